//! JSON lines on stdin and stdout, with a thread for each call.

mod call;
mod dispatch;
mod server;

pub use self::dispatch::Request;
pub use call::Call;
pub use server::serve;

/// Stops long work when its call is cancelled or fenced.
pub type Check<'a> = &'a (dyn Fn() -> crate::error::Result<()> + Sync);

/// The reply of an operation that has nothing to report: `{}`.
#[derive(Debug, serde::Serialize)]
pub struct Done {}

/// One file that an operation could not handle, while it handled the rest.
#[derive(Debug, serde::Serialize)]
pub struct Failed {
    pub id: u64,
    pub reason: String,
}
