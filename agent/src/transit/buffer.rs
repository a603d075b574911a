//! Reused memory for chunks, aligned for direct I/O.

use std::ops::{Deref, DerefMut};

use parking_lot::Mutex;
use rustix::mm::{Advice, madvise};

use super::cut::CHUNK;

const HUGE_PAGE: usize = 2 << 20;
const SLAB: usize = 4 * HUGE_PAGE;

/// A stack, so that the buffer that is still in the processor's cache is used next.
static FREE: Mutex<Vec<&'static mut [u8]>> = Mutex::new(Vec::new());

/// `CHUNK` bytes with stale content. The memory stays with the process, which ends when idle.
pub struct Buffer(&'static mut [u8]);

impl Buffer {
    pub fn take() -> Self {
        let mut free = FREE.lock();
        loop {
            match free.pop() {
                Some(memory) => return Self(memory),
                None => free.extend(slab().chunks_exact_mut(CHUNK).rev()),
            }
        }
    }
}

/// In huge pages a chunk is one segment for the disk's controller instead of 32.
fn slab() -> &'static mut [u8] {
    let memory = vec![0; SLAB + HUGE_PAGE].leak();
    let start = memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let slab = &mut memory[start..][..SLAB];
    // SAFETY: the range is ours, and this advice never changes its content.
    let _ = unsafe { madvise(slab.as_mut_ptr().cast(), SLAB, Advice::LinuxHugepage) };
    slab
}

impl Drop for Buffer {
    fn drop(&mut self) {
        FREE.lock().push(std::mem::take(&mut self.0));
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0
    }
}
