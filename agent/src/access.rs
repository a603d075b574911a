//! The group and mode that a site gives to what it publishes.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Stat, chownat, fchmod, fchown, fstat, openat};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgroups};

use crate::child::{Child, Environment};
use crate::error::{Code, Context, Error, Result};
use crate::protocol::Call;
use crate::volume::manifest::{FileKind, Revision};

const SETGID: u32 = 0o2000;

/// The default leaves the group to the file system, and the mode to the source or the umask.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Access {
    group: Option<Gid>,
    mode: Option<u32>,
}

impl Access {
    pub fn new(group: Option<&str>, mode: Option<u32>, call: &Call) -> Result<Self> {
        Ok(Self {
            group: group.map(|name| own_group(name, call)).transpose()?,
            mode: mode.map(|mode| mode & 0o777 | 0o400),
        })
    }

    /// What a directory is made with: private, if it is about to get a mode.
    pub fn first_mode(self) -> Mode {
        Mode::from_raw_mode(if self.mode.is_some() { 0o700 } else { 0o777 })
    }

    /// Whether a file has the group and mode that `dress` would give it.
    pub fn fits(self, file: &Revision, stat: &Stat) -> bool {
        let mode = self.mode.filter(|_| file.kind == FileKind::File);
        stat.st_mode & 0o7777 == mode.unwrap_or(file.permissions())
            && self.group.is_none_or(|group| group.as_raw() == stat.st_gid)
    }

    /// `usual` is the file's mode where the site sets none.
    pub fn dress(self, file: impl AsFd, usual: Option<u32>) -> Result<(), Errno> {
        if self.group.is_some() {
            fchown(&file, None, self.group)?;
        }
        let mode = self.mode.or(usual).map(Mode::from_raw_mode);
        mode.map_or(Ok(()), |mode| fchmod(file, mode))
    }

    pub fn dress_symlink(self, parent: impl AsFd, name: &[u8]) -> Result<(), Errno> {
        match self.group {
            None => Ok(()),
            group => chownat(parent, name, None, group, AtFlags::SYMLINK_NOFOLLOW),
        }
    }

    /// Only its owner may change a directory, so another user's stays as it is.
    pub fn dress_directory(self, parent: impl AsFd, name: &[u8]) -> Result<(), Errno> {
        if self == Self::default() {
            return Ok(());
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = openat(parent, name, flags, Mode::empty())?;
        match self.dress_open_directory(directory, None) {
            Err(Errno::PERM) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn dress_open_directory(
        self,
        directory: impl AsFd,
        usual: Option<u32>,
    ) -> Result<(), Errno> {
        // The store's own setgid bit gives new files their group, and stays.
        let inherited = fstat(&directory)?.st_mode & SETGID;
        let entering = |mode: u32| mode | 0o700 | (mode & 0o044) >> 2;
        let mode = self
            .mode
            .map(entering)
            .or(usual)
            .map(|mode| mode | inherited);
        Self { mode, ..self }.dress(directory, None)
    }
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
            format!("this node has no group {name}; correct store_group, or give its number"),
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
