//! Questions that the agent puts to its caller while a call runs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::Check;
use super::call::send;
use crate::error::{Error, Result};

const CHECK_EVERY: Duration = Duration::from_millis(50);

static NEXT: AtomicU64 = AtomicU64::new(1);
static OPEN: Mutex<BTreeMap<u64, Sender<Box<RawValue>>>> = Mutex::new(BTreeMap::new());

/// Waits for a newer value of the credentials in the arguments of the call `id`.
pub fn renew<T: DeserializeOwned>(id: u64, check: Check) -> Result<T> {
    let (number, (sender, answers)) = (NEXT.fetch_add(1, Ordering::Relaxed), mpsc::channel());
    OPEN.lock().insert(number, sender);
    // If the caller is gone, the call is cancelled.
    send(&serde_json::json!({"id": id, "ask": number}));
    let answer = loop {
        match (answers.recv_timeout(CHECK_EVERY), check()) {
            (Ok(answer), _) => break Ok(answer),
            (_, Err(error)) => break Err(error),
            _ => {}
        }
    };
    OPEN.lock().remove(&number);
    // The parser's message could quote a secret.
    serde_json::from_str(answer?.get()).map_err(|_| {
        Error::bad_request("the renewed credentials are not valid; report this as a bug")
    })
}

pub(super) fn answer(number: u64, result: Box<RawValue>) {
    if let Some(waiting) = OPEN.lock().get(&number) {
        let _ = waiting.send(result);
    }
}
