//! The transports' error.

/// A failure that ends the job. It is one pointer wide, so that results on the fast path stay in registers.
#[derive(Debug, Clone)]
pub struct Fault(Box<Details>);

#[derive(Debug, Clone)]
struct Details {
    message: String,
    peer: Option<usize>,
}

impl Fault {
    /// A failure on the way to `peer`, which may only mean that the peer has died.
    #[cold]
    pub fn towards(peer: usize, message: String) -> Self {
        Self(Box::new(Details {
            message,
            peer: Some(peer),
        }))
    }

    /// What happened, and what to do.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// See [`Self::towards`].
    pub fn peer(&self) -> Option<usize> {
        self.0.peer
    }
}

impl From<String> for Fault {
    #[cold]
    fn from(message: String) -> Self {
        Self(Box::new(Details {
            message,
            peer: None,
        }))
    }
}

impl From<std::io::Error> for Fault {
    #[cold]
    fn from(error: std::io::Error) -> Self {
        rmpi_control::system::explain(&error).into()
    }
}
