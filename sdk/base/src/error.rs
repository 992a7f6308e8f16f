//! Errors, and the guard that turns a panic into one.

use rillet_abi as abi;
use std::cell::Cell;
use std::fmt::{self, Display};
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The `RILLET_ERROR_*` codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum ErrorKind {
    InvalidArgument = abi::ERROR_INVALID_ARGUMENT,
    NotFound = abi::ERROR_NOT_FOUND,
    BadFile = abi::ERROR_BAD_FILE,
    Unsupported = abi::ERROR_UNSUPPORTED,
    OutOfMemory = abi::ERROR_OUT_OF_MEMORY,
    Device = abi::ERROR_DEVICE,
    NotFinite = abi::ERROR_NOT_FINITE,
    Cancelled = abi::ERROR_CANCELLED,
    State = abi::ERROR_STATE,
    Internal = abi::ERROR_INTERNAL,
    Ranks = abi::ERROR_RANKS,
    Busy = abi::ERROR_BUSY,
    Full = abi::ERROR_FULL,
    Io = abi::ERROR_IO,
}

impl ErrorKind {
    /// An unknown code counts as internal.
    pub fn from_code(code: i32) -> Self {
        use ErrorKind::*;
        [
            InvalidArgument,
            NotFound,
            BadFile,
            Unsupported,
            OutOfMemory,
            Device,
            NotFinite,
            Cancelled,
            State,
            Ranks,
            Busy,
            Full,
            Io,
        ]
        .into_iter()
        .find(|kind| *kind as i32 == code)
        .unwrap_or(Internal)
    }

    /// A file that ends early, or is not text where text is due, is bad; the system is not at fault.
    pub fn of_io(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::NotFound,
            io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData => Self::BadFile,
            io::ErrorKind::OutOfMemory => Self::OutOfMemory,
            _ => Self::Io,
        }
    }

    /// Whether it follows from the request alone, and so comes before any work.
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::InvalidArgument | Self::Unsupported | Self::State | Self::Full)
    }

    /// Whether an object that raised this may be in a state that it cannot go on from.
    pub fn spoils_state(self) -> bool {
        matches!(self, Self::Device | Self::NotFinite | Self::Internal | Self::Ranks)
    }
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Says where the error arose: a file, an option, a stage.
    #[must_use]
    pub fn within(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }

    pub fn io(path: impl Display, error: &io::Error) -> Self {
        Self::new(ErrorKind::of_io(error), format!("cannot read {path}: {error}"))
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] of a kind, with a formatted message.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)) };
}

/// Returns an [`Error`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`Error`] unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => $crate::bail!($($error)+),
        }
    };
}

thread_local! {
    static PANIC_PLACE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Runs `body`, turning a panic into an internal error and printing nothing.
pub fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // Each shared library has its own standard library, so this hook is not the host program's.
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| panic::set_hook(Box::new(|info| PANIC_PLACE.set(info.location().map(ToString::to_string)))));
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let place = PANIC_PLACE.take().map(|place| format!(" at {place}")).unwrap_or_default();
        bail!(Internal, "internal error{place}: {}", text.unwrap_or("a panic"))
    })
}
