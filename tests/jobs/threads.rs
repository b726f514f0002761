//! Threads of the program and of rmpi, in one rank.
