/// Each message is complete: it names the object, the cause and, where there is one, the cure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Data(#[from] lockstep_dataset::Error),
    #[error(transparent)]
    Collective(#[from] lockstep_collective::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether the same command is sure to fail again until a person changes something.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Error::BadInput(_) => true,
            Error::Data(error) => error.is_bad_input(),
            Error::Failed(_) | Error::Collective(_) => false,
        }
    }
}

/// Returns [`Error::BadInput`] with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::BadInput(format!($($message)+)));
        }
    };
}
pub(crate) use require;
