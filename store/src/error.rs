/// A failure. Each message is complete: it names the object, the cause and, where there is one, the cure.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// An option, a URL or a source that cannot work.
    #[error("{0}")]
    Invalid(String),
    /// A part of a dataset is missing or is not what was written.
    #[error("{url} {problem}; restore it from a copy, or make the dataset again")]
    Damaged {
        /// The object.
        url: String,
        /// What is wrong with it, as a predicate.
        problem: String,
    },
    /// The store gave an answer that will not change: no such bucket, no permission.
    #[error("cannot {verb} {url}: {cause}")]
    Refused {
        /// What was tried, such as `read`.
        verb: &'static str,
        /// The object.
        url: String,
        /// Why it failed.
        cause: String,
    },
    /// The store did not answer, or failed for longer than we wait.
    #[error("cannot {verb} {url}: {cause}")]
    Unavailable {
        /// What was tried, such as `read`.
        verb: &'static str,
        /// The object.
        url: String,
        /// Why it failed.
        cause: String,
    },
    /// The disk, the bucket or a quota is used up.
    #[error("cannot write {url}: {cause}; free some space there, and the same command goes on")]
    Full {
        /// The object.
        url: String,
        /// Why it failed.
        cause: String,
    },
    /// This machine failed us: no thread, no process, no temporary file.
    #[error("{0}")]
    System(String),
}

/// A result whose error is by default an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Whether the same call is sure to fail again until a person changes something.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Error::Invalid(_) | Error::Damaged { .. } | Error::Refused { .. })
    }
}

/// Returns [`Error::Invalid`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::invalid!($($message)+));
        }
    };
}

/// Makes an [`Error::Invalid`] with the formatted message.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)+) => {
        $crate::Error::Invalid(format!($($message)+))
    };
}

/// Why a cloud's chain of credentials gave none.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct NoCredentials {
    /// Free of secrets, and with the cure.
    pub cause: String,
    /// Whether it may be over without a person's help.
    pub may_pass: bool,
}
