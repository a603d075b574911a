//! Keeps work out of the bare mount point of a spool's disk, or a new store's.
//!
//! An identity file couldn't tell that from a wiped spool, which must fill again by itself.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::error::{Code, Error, Result};
use crate::os::disk;

/// Makes the spool, unless its disk is not mounted.
pub fn make(spool: &Path) -> Result<()> {
    check("spool", spool)?;
    disk::make_private(spool)
}

/// `what` says what is at the path.
pub fn check(what: &str, path: &Path) -> Result<()> {
    let fstab = fs::read("/etc/fstab").unwrap_or_default();
    match unmounted(path, &fstab, || fs::read("/proc/self/mounts").ok()) {
        None => Ok(()),
        Some(point) => Err(Error::permanent(
            Code::Unmounted,
            format!(
                "the {what} {} is below {}, which /etc/fstab names and which isn't mounted; mount it",
                path.display(),
                point.display()
            ),
        )),
    }
}

fn unmounted(spool: &Path, fstab: &[u8], mounts: impl Fn() -> Option<Vec<u8>>) -> Option<PathBuf> {
    let real = disk::resolve(spool);
    // Only points on the spool's way are touched, since another may be a dead network mount.
    let expected = points(fstab)
        .filter(|point| spool.starts_with(point) || real.starts_with(point))
        .map(|point| disk::resolve(&point))
        .filter(|point| real.starts_with(point) && point.parent().is_some())
        .max()?;
    let mounted = points(&mounts()?).any(|p| real.starts_with(&p) && p.starts_with(&expected));
    (!mounted).then_some(expected)
}

/// The mount points in a table of fstab's format.
fn points(table: &[u8]) -> impl Iterator<Item = PathBuf> {
    table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line
            .split(u8::is_ascii_whitespace)
            .filter(|f| !f.is_empty());
        let (device, point) = (fields.next()?, fields.next()?);
        (!device.starts_with(b"#")).then(|| OsString::from_vec(unescape(point)).into())
    })
}

fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    loop {
        let (byte, rest) = match *text {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, &text[4..])
            }
            [byte, ..] => (byte, &text[1..]),
            [] => return plain,
        };
        plain.push(byte);
        text = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_disk_that_should_hold_the_spool_counts() {
        let home = tempfile::tempdir().unwrap();
        let top = home.path().canonicalize().unwrap();
        fs::create_dir(top.join("a b")).unwrap();
        std::os::unix::fs::symlink("a b", top.join("link")).unwrap();
        let table = |text: &str| text.replace('@', top.to_str().unwrap()).into_bytes();
        for (spool, fstab, mounts, away) in [
            ("a b/spool", r" x  @/a\040b/ xfs", "x / xfs", true),
            ("a b/spool", r"x @/a\040b xfs", r"x @/a\040b xfs", false),
            (
                "a b/spool",
                r"x @/a\040b xfs",
                r"x @/a\040b/spool xfs",
                false,
            ),
            ("a b/spool", "x @ xfs\nx @/a\\040b xfs", "x @ xfs", true),
            ("link/spool", r"x @/a\040b xfs", "x / xfs", true),
            ("link/spool", "x @/link xfs", "x / xfs", true),
            ("link/spool", "x @/link xfs", r"x @/a\040b xfs", false),
            (
                "a b/spool",
                "#x @ xfs\nx none swap\nx / xfs\nx @/a",
                "",
                false,
            ),
        ] {
            let found = unmounted(&top.join(spool), &table(fstab), || Some(table(mounts)));
            assert_eq!(
                found,
                away.then(|| top.join("a b")),
                "{fstab} with {mounts}"
            );
        }
    }
}
