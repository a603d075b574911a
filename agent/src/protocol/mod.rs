//! JSON lines on stdin and stdout, with a thread for each call.

pub mod ask;
pub mod call;
pub mod paths;
pub mod server;

pub use self::ask::renew;
pub use self::call::{Call, Check};
pub use self::server::{raise_file_limit, serve};

use crate::error::{Code, Error};

/// The reply of an operation that has nothing to report: `{}`.
#[derive(Debug, serde::Serialize)]
pub struct Done {}

/// One file that an operation could not handle, while it handled the rest.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Failed {
    pub id: u64,
    pub code: Code,
    pub reason: String,
}

impl Failed {
    pub fn new(id: u64, code: Code, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { id, code, reason }
    }

    pub fn of(id: u64, error: Error) -> Self {
        Self::new(id, error.code, error.message)
    }
}
