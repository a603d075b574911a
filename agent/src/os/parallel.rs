//! Spreads blocking file work over threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};

use crate::error::{Context, Result};

/// More threads than cores, so that some hash while others wait for the disk.
fn threads() -> usize {
    (2 * thread::available_parallelism().map_or(1, usize::from)).clamp(8, 16)
}

/// As `Scope::spawn`, which panics when no thread can be started.
pub fn spawn<'scope, R: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> R + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, R>> {
    thread::Builder::new()
        .spawn_scoped(scope, work)
        .context(|| "start a thread")
}

/// Applies `work` to every item, and returns the results in order. The first error stops it.
///
/// Each thread has a state of its own, from `start`.
pub fn map<I: Sync, S, R: Send>(
    items: &[I],
    start: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    run(threads(), items, start, work)
}

/// As `map`, for work that waits for a server and not for this machine.
pub fn map_on<I: Sync, R: Send>(
    threads: usize,
    items: &[I],
    work: impl Fn(&I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    run(threads, items, || (), |(), item| work(item))
}

fn run<I: Sync, S, R: Send>(
    threads: usize,
    items: &[I],
    start: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let (mut state, mut results) = (start(), Vec::new());
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else {
                return Ok(results);
            };
            let result = work(&mut state, item);
            results.push((
                index,
                result.inspect_err(|_| next.store(items.len(), Ordering::Relaxed))?,
            ));
        }
    };
    let mut results = thread::scope(|scope| {
        let mut workers = Vec::new();
        for _ in 0..threads.min(items.len()) {
            match spawn(scope, worker) {
                Ok(started) => workers.push(started),
                Err(error) if workers.is_empty() => return Err(error),
                // At the user's limit of threads, fewer do the work.
                Err(_) => break,
            }
        }
        let joined = workers.into_iter().map(|worker| worker.join());
        joined
            .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect::<Result<Vec<_>>>()
    })?
    .into_iter()
    .flatten()
    .collect::<Vec<_>>();
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// As `map`, for items so cheap that a thread should take many neighbours at a time.
pub fn map_runs<I: Sync, S, R: Send>(
    items: &[I],
    start: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let runs: Vec<_> = items.chunks((items.len() / 64).max(1)).collect();
    let results = map(&runs, start, |state, run| {
        run.iter()
            .map(|item| work(state, item))
            .collect::<Result<Vec<_>>>()
    })?;
    Ok(results.into_iter().flatten().collect())
}
