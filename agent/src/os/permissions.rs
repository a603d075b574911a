//! Who may read a copy: never more people than at the source, unless the configuration says so.
//!
//! docs/reference/permissions.md has the rules.

use std::os::fd::AsFd;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{
    AtFlags, CWD, Gid, Mode, OFlags, Stat, chownat, fchmod, fchown, fstat, mkdirat, openat, statat,
};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgroups};

use super::child::{Child, Environment};
use super::stat::{FileKind, kind_of};
use crate::error::{Code, Context, Error, Result};
use crate::protocol::Call;

const SETGID: u32 = 0o2000;
/// The sticky bit marks a folder that is closed only because all its files are, and so may be
/// opened for another file. A person's `chmod 700` removes the mark.
const MARK: u32 = 0o1000;
pub const EVERYBODY: u32 = 0o644;
pub const GROUP: u32 = 0o640;
pub const OWNER: u32 = 0o600;

/// Or one thread could undo what another has just opened.
static OPENING: Mutex<()> = Mutex::new(());

/// The configured group and mode, and the mode at the source of what is being made. Until that is
/// given, only the owner may read.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Access {
    group: Option<Gid>,
    mode: Option<u32>,
    /// The source needs credentials, whatever its revisions' modes say.
    private: bool,
    source: u32,
    /// The bits that an embargo takes away until it ends.
    withheld: Option<u32>,
}

impl Access {
    pub fn new(group: Option<&str>, mode: Option<u32>, private: bool, call: &Call) -> Result<Self> {
        Ok(Self {
            group: group.map(|name| own_group(name, call)).transpose()?,
            mode: mode.map(|mode| mode & 0o777 | 0o400),
            private,
            ..Self::default()
        })
    }

    /// Under an embargo, nothing is more open than `mode`.
    pub fn at_most(self, mode: Option<u32>) -> Self {
        // Whoever may read a file may run it, and enter its folder.
        let withheld = mode.map(|mode| 0o077 & !(mode | (mode & 0o044) >> 2));
        Self { withheld, ..self }
    }

    /// For a copy of what has this mode at the source.
    pub fn of(self, source: u32) -> Self {
        Self { source, ..self }
    }

    /// For what names or holds files with these modes: whoever reads it reads of them all.
    pub fn of_all(self, modes: impl IntoIterator<Item = u32>) -> Self {
        self.of(readers_of_all(modes))
    }

    /// For a folder above files with these modes. Whoever may read one can list it at the source.
    pub fn of_any(self, modes: impl IntoIterator<Item = u32>) -> Self {
        self.of(readers_of_any(modes))
    }

    /// The mode of a copy. Every other mode in a store follows from this one.
    pub fn file_mode(self) -> u32 {
        let source = self.source & if self.private { 0o700 } else { 0o777 };
        let everybody = source & source >> 3 & 0o005;
        // Without store_group the copy's group has nothing to do with the source's.
        let group = self.group.map_or(everybody << 3, |_| source & 0o070);
        let mode = (self.mode).unwrap_or(source & 0o700 | 0o400 | group | everybody);
        mode & !self.withheld.unwrap_or(0)
    }

    /// Whoever may read may enter, and only `store_mode` lets anybody but the owner write.
    pub fn folder_mode(self) -> u32 {
        let readers = self.file_mode() & 0o044;
        let configured = self.mode.map_or(0, |_| self.file_mode());
        let mode = configured | 0o700 | readers | readers >> 2;
        let provisional = (self.mode.is_none() || self.withheld.is_some()) && mode != 0o755;
        mode | if provisional { MARK } else { 0 }
    }

    /// Whether a file has the group and mode that `apply` would give it.
    pub fn fits(self, kind: FileKind, stat: &Stat) -> bool {
        (kind != FileKind::File || stat.st_mode & 0o7777 == self.file_mode())
            && self.has_group(stat)
    }

    /// The bits by which a file or folder lets more people read or write than it should.
    pub fn excess(self, stat: &Stat) -> u32 {
        let is_folder = kind_of(stat) == Some(FileKind::Directory);
        let (mut allowed, matters) = match is_folder {
            // Whether a group that may enter may also write is for the site to say.
            true => (
                self.folder_mode() | (self.folder_mode() & 0o040) >> 1,
                0o077,
            ),
            false => (self.file_mode(), 0o066),
        };
        if !self.has_group(stat) && allowed & 0o004 == 0 {
            allowed &= !0o070;
        } else if !self.has_group(stat) && !is_folder {
            allowed &= !0o020;
        }
        stat.st_mode & matters & !allowed
    }

    fn has_group(self, stat: &Stat) -> bool {
        self.group.is_none_or(|group| group.as_raw() == stat.st_gid)
    }

    pub fn apply(self, file: impl AsFd) -> Result<(), Errno> {
        self.give(file, self.file_mode())
    }

    fn give(self, file: impl AsFd, mode: u32) -> Result<(), Errno> {
        if self.group.is_some() {
            fchown(&file, None, self.group)?;
        }
        fchmod(file, Mode::from_raw_mode(mode))
    }

    /// Takes the excess from a file or folder.
    pub fn close(self, opened: impl AsFd) -> Result<(), Errno> {
        let stat = fstat(&opened)?;
        let (found, excess) = (stat.st_mode & 0o7777, self.excess(&stat));
        if excess == 0 {
            return Ok(());
        }
        if kind_of(&stat) != Some(FileKind::Directory) {
            return self.give(opened, found & (0o700 | self.file_mode()));
        }
        // What a person has closed in part must not be opened again later.
        let mark = self.folder_mode() & MARK;
        match found & 0o055 == 0o055 || is_marked(&stat) {
            true => self.give(opened, found & (SETGID | self.folder_mode()) | mark),
            false => fchmod(opened, Mode::from_raw_mode(found & !excess)),
        }
    }

    pub fn apply_to_symlink(self, parent: impl AsFd, name: &[u8]) -> Result<(), Errno> {
        match self.group {
            None => Ok(()),
            group => chownat(parent, name, None, group, AtFlags::SYMLINK_NOFOLLOW),
        }
    }

    /// Makes a folder, unless it is there. With the mark, a kill before `admit` does no harm.
    pub fn make_folder(parent: impl AsFd, name: &[u8]) -> Result<(), Errno> {
        match mkdirat(&parent, name, Mode::from_raw_mode(MARK | 0o700)) {
            Err(Errno::EXIST) => return Ok(()),
            outcome => outcome?,
        }
        // Some FUSE file systems keep the sticky bit only after a chmod.
        let mode = statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
        if mode & 0o1777 == 0o700 {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let made = openat(&parent, name, flags, Mode::empty())?;
            // If that is refused too, the folder stays private.
            let _ = fchmod(made, Mode::from_raw_mode(mode | MARK));
        }
        Ok(())
    }

    /// Lets the readers into a folder that has the mark. Any other stays as it is.
    pub fn admit(self, folder: impl AsFd) -> Result<(), Errno> {
        self.open_marked(folder, self.folder_mode())
    }

    /// As `admit`, for a folder that all sources share. It becomes like the one that it lies in.
    pub fn admit_like(folder: impl AsFd, parent: &Stat) -> Result<(), Errno> {
        let access = Self {
            group: Some(Gid::from_raw(parent.st_gid)),
            ..Self::default()
        };
        access.open_marked(&folder, parent.st_mode & 0o775)?;
        // The agent's user may be outside that group, and then the group gets no more than others.
        Self::default().open_marked(folder, 0o700 | ((parent.st_mode & 0o005) * 0o011))
    }

    fn open_marked(self, folder: impl AsFd, wanted: u32) -> Result<(), Errno> {
        let lacks = |stat: &Stat| is_marked(stat) && (wanted ^ MARK) & !(stat.st_mode ^ MARK) != 0;
        let found = fstat(&folder)?;
        if !(lacks(&found) || is_marked(&found) && !self.has_group(&found)) {
            return Ok(());
        }
        // Other campaigns may share the folder, and their group must keep it.
        if self.withheld.is_some() && !self.has_group(&found) && found.st_mode & 0o070 != 0 {
            return Ok(());
        }
        let _alone = OPENING.lock();
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = openat(folder, ".", flags, Mode::empty())?;
        let found = fstat(&opened)?;
        // The store's own setgid bit gives new files their group, and stays.
        let mode = wanted | found.st_mode & (SETGID | 0o777);
        match is_marked(&found).then(|| self.give(opened, mode)) {
            // Only its owner may change a folder.
            Some(Err(Errno::PERM)) | None => Ok(()),
            Some(outcome) => outcome,
        }
    }

    /// For the store's top and its own folder. Without `store_mode`, the umask decides.
    pub fn make_top(self, path: &std::path::Path) -> Result<(), Errno> {
        let open = || rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        if self.mode.is_some() {
            Self::make_folder(CWD, path.as_os_str().as_encoded_bytes())?;
            return self.admit(open()?);
        }
        match (mkdirat(CWD, path, Mode::from_raw_mode(0o775)), self.group) {
            (Err(Errno::EXIST), _) | (Ok(()), None) => Ok(()),
            (made, group) => made.and_then(|()| fchown(open()?, None, group)),
        }
    }
}

/// The mode of a file that only those may read who may read all of these.
pub fn readers_of_all(modes: impl IntoIterator<Item = u32>) -> u32 {
    modes.into_iter().fold(EVERYBODY, |all, mode| all & mode) | OWNER
}

/// The mode of a file that all may read who may read any of these.
pub fn readers_of_any(modes: impl IntoIterator<Item = u32>) -> u32 {
    let readers = modes.into_iter().map(|mode| mode & (0o040 | mode >> 3 & 4));
    readers.fold(OWNER, |any, mode| any | mode)
}

/// A folder that takes the place of `old` must not undo what a person has closed there.
pub fn inherit(new: impl AsFd, old: &Stat) -> Result<(), Errno> {
    if is_marked(old) || old.st_mode & 0o055 == 0o055 {
        return Ok(());
    }
    let found = fstat(&new)?;
    let same_group =
        found.st_gid == old.st_gid || fchown(&new, None, Some(Gid::from_raw(old.st_gid))).is_ok();
    let kept = SETGID | 0o700 | old.st_mode & if same_group { 0o077 } else { 0 };
    fchmod(new, Mode::from_raw_mode(found.st_mode & kept))
}

fn is_marked(folder: &Stat) -> bool {
    matches!(folder.st_mode & 0o1777, 0o1700 | 0o1750)
}

/// The group with this name or number, if the agent may give files to it.
fn own_group(name: &str, call: &Call) -> Result<Gid> {
    let number = match name.parse() {
        Ok(number) => Some(number),
        Err(_) => look_up(name, call)?,
    };
    let Some(group) = number
        .filter(|&number| number != u32::MAX)
        .map(Gid::from_raw)
    else {
        return Err(Error::permanent(
            Code::WrongGroup,
            format!(
                "this node has no group {name}; correct store_group or the embargo's group, or give its number"
            ),
        ));
    };
    let groups = getgroups().context(|| "list the agent's groups")?;
    if geteuid().is_root() || getegid() == group || groups.contains(&group) {
        return Ok(group);
    }
    Err(Error::permanent(
        Code::WrongGroup,
        format!("the agent's user is not in the group {name}; add it, or change store_group"),
    ))
}

/// A static program can't load the modules that know LDAP's groups, but getent can.
fn look_up(name: &str, call: &Call) -> Result<Option<u32>> {
    let mut command = Child::command("getent", &Environment::new())?;
    command.args(["group", "--", name]);
    let (mut child, mut first) = (Child::spawn(command)?, None);
    call.wait_for(|| {
        let (lines, status) = child.watch(Duration::from_millis(100))?;
        first = first.take().or(lines.into_iter().next());
        Ok(status)
    })?;
    Ok(first.and_then(|line| line.split(':').nth(2)?.parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobody_gains_by_a_copy() {
        let grouped = Access {
            group: Some(Gid::from_raw(7)),
            ..Access::default()
        };
        for source in 0..0o10000 {
            let (group, others) = (source >> 3 & 7, source & 7);
            let alone = Access::default().of(source).file_mode();
            assert_eq!((alone >> 3 | alone) & 7 & !(group & others & 5), 0);
            let shared = grouped.of(source).file_mode();
            assert_eq!((shared >> 3 & 7, shared & 7), (group, alone & 7));
            assert_eq!(alone & !0o077, source & 0o700 | 0o400);
        }
    }
}
