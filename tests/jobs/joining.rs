//! Every rank joins its own job, or the job fails and says why.
