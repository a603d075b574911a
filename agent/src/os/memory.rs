//! Ends the agent with an explanation when memory runs out. Rust itself would only abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

use crate::error::NO_MEMORY;

#[global_allocator]
static ALLOCATOR: Explaining = Explaining;

struct Explaining;

// SAFETY: each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Explaining {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        or_exit(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Every operation is safe against a kill, so nothing needs cleaning up.
fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        // Writing to stderr allocates nothing. The lock keeps other threads from repeating it.
        let mut stderr = std::io::stderr().lock();
        let _ = writeln!(stderr, "shotrelay-agent: out of memory{NO_MEMORY}");
        // SAFETY: it ends the process, and runs no handlers that could allocate.
        unsafe { libc::_exit(1) }
    }
    memory
}
