//! What is particular to Linux: TCP's options and counters, and the process's own set-up.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, getrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::Interest;
use tokio::net::TcpStream;

/// A connection that hears nothing for this long is closed by the kernel, and then replaced.
const DEAD_AFTER: Duration = Duration::from_secs(25);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(10);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(5);
const FIRST_WINDOW: libc::c_int = 3 << 20;

/// The kernel's view of one connection.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub min_rtt: Duration,
    pub smoothed_rtt: Duration,
    pub segments: u32,
    pub retransmitted: u32,
}

pub fn tune(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_AFTER);
    socket.set_tcp_keepalive(&keepalive.with_interval(KEEPALIVE_EVERY))?;
    socket.set_tcp_user_timeout(Some(DEAD_AFTER))
}

/// Starts the receive buffer at the size that autotuning would take many round trips to reach.
/// TCP then also acknowledges once a read, not once a packet. Call it before connecting or
/// listening.
///
/// `SO_RCVBUF` is capped at 208 kB on a stock kernel. Raising the low-water mark also grows the
/// buffer, as far as `tcp_rmem` allows.
pub fn widen(socket: &impl AsRawFd) {
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, FIRST_WINDOW);
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, 1);
    // The mark has also clamped the window, which would limit its scale for good.
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, 0);
}

/// Waits, without reading, until `bytes` have piled up in the socket or it has closed.
pub async fn piled_up(stream: &TcpStream, bytes: libc::c_int) {
    struct Marked<'a>(&'a TcpStream);
    impl Drop for Marked<'_> {
        fn drop(&mut self) {
            set_option(self.0, libc::SOL_SOCKET, libc::SO_RCVLOWAT, 1);
        }
    }
    set_option(stream, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes);
    let _marked = Marked(stream);
    let _ = stream
        .async_io(Interest::READABLE, || poll_now(stream, PollFlags::IN))
        .await;
}

/// For options that only tune, so that a kernel which refuses them does no harm.
fn set_option(socket: &impl AsRawFd, level: libc::c_int, name: libc::c_int, value: libc::c_int) {
    let (place, len) = (
        (&raw const value).cast(),
        size_of_val(&value) as libc::socklen_t,
    );
    // SAFETY: the kernel reads at most `len` bytes at `place`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, place, len) };
}

/// Polling is also what asks the kernel for a wake-up.
fn poll_now(stream: &TcpStream, flags: PollFlags) -> io::Result<()> {
    match poll(
        &mut [PollFd::new(stream, flags)],
        Some(&Timespec::default()),
    )? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}

/// All zero where the kernel doesn't tell.
pub fn counters(stream: &TcpStream) -> Counters {
    // Places in `struct tcp_info`, in 32-bit words. C libraries declare only its oldest part.
    const RTT: usize = 17;
    const TOTAL_RETRANS: usize = 25;
    const MIN_RTT: usize = 37;
    const DATA_SEGS_OUT: usize = 39;
    let mut info = [0u32; DATA_SEGS_OUT + 1];
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (fd, place) = (stream.as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes at `place`.
    unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len) };
    let min_rtt = match info[MIN_RTT] {
        0 | u32::MAX => info[RTT],
        micros => micros,
    };
    Counters {
        min_rtt: Duration::from_micros(min_rtt.into()),
        smoothed_rtt: Duration::from_micros(info[RTT].into()),
        segments: info[DATA_SEGS_OUT],
        retransmitted: info[TOTAL_RETRANS],
    }
}

/// Waits until TCP has put all that was written on the wire.
///
/// Data that waits in a socket can't be overtaken or given to another connection, and leaves
/// later in a burst that the token bucket doesn't see.
pub async fn drained(stream: &TcpStream) -> io::Result<()> {
    let mut unsent: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::SIOCOUTQNSD as _, &mut unsent) };
    if unsent == 0 {
        return Ok(());
    }
    // The mark is only set while waiting, because it would also cut writes short.
    let socket = SockRef::from(stream);
    socket.set_tcp_notsent_lowat(1)?;
    let writable = || poll_now(stream, PollFlags::OUT);
    stream.async_io(Interest::WRITABLE, writable).await?;
    socket.set_tcp_notsent_lowat(0)
}

/// Leaves the agent's session and process tree, and closes what it let us inherit.
/// Call it before any thread is started.
pub fn detach() -> io::Result<()> {
    // `close_range` needs Linux 5.9.
    let names = std::fs::read_dir("/proc/self/fd")?.flatten();
    let open = Vec::from_iter(names.filter_map(|fd| fd.file_name().to_str()?.parse().ok()));
    // SAFETY: the process has one thread, and nothing in it owns a descriptor above stderr.
    let status = unsafe {
        for fd in open.into_iter().filter(|&fd| fd > 2) {
            libc::close(fd);
        }
        libc::daemon(0, 1)
    };
    match status {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn file_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    limit.map_or(usize::MAX, |limit| limit as usize)
}
