use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub struct Error {
    /// An `abi::ERROR_*` value.
    pub code: i32,
    pub message: String,
}

impl Error {
    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self { code: rillet_abi::ERROR_INVALID_ARGUMENT, message: message.to_string() }
    }
}

impl From<rillet_base::Error> for Error {
    fn from(error: rillet_base::Error) -> Self {
        Self { code: error.kind as i32, message: error.message }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
