//! Adapters, ports and networks as real sites have them.
