//! What the C face does with doubtful arguments, freed handles and callbacks that throw.
