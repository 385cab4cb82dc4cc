/// What can go wrong with a run. Each message is complete: it names the object, the cause and any cure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user must change the command, the config or the data.
    #[error("{0}")]
    BadInput(String),
    /// Something failed that may work next time.
    #[error("{0}")]
    Failed(String),
    /// The run itself has gone wrong, and would again.
    #[error("{0}")]
    Stuck(String),
    /// Another supervisor of the same job holds the run now.
    #[error("another of the job's processes leads it now")]
    Deposed,
    /// The store or a dataset failed.
    #[error(transparent)]
    Data(#[from] lockstep_store::Error),
    /// The exchange between ranks failed.
    #[error(transparent)]
    Collective(#[from] lockstep_collective::Error),
}

/// A result with this crate's error.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The error for a fault that a GPU has reported.
    pub fn of_gpu(cause: String) -> Error {
        Error::Failed(format!("the GPU failed: {cause}"))
    }

    /// Whether the same command is sure to fail again until a person changes something.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Error::BadInput(_) => true,
            Error::Data(error) => error.is_bad_input(),
            Error::Failed(_) | Error::Stuck(_) | Error::Deposed | Error::Collective(_) => false,
        }
    }

    /// Whether starting again without a person's help is pointless.
    pub fn is_lasting(&self) -> bool {
        self.is_bad_input() || matches!(self, Error::Stuck(_) | Error::Data(lockstep_store::Error::Full { .. }))
    }
}

/// Returns [`Error::BadInput`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::BadInput(format!($($message)+)));
        }
    };
}
