//! Registered memory never goes stale, and the process stays the program's.
