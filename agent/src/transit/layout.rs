//! What a slot knows of a volume that has no finished image there.
//!
//! The layout is a manifest whose hashes are yet to be found. It fixes each file's offset, so its
//! hash names the chunks at every site. Beside it, the slot notes where the files are read from,
//! and where this site's draft is.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ahead;
use super::cut::{Cut, Pieces};
use super::draft::{Draft, lost};
use super::journal::Journal;
use crate::error::{Code, Context, Error, Result};
use crate::os::disk;
use crate::protocol::Failed;
use crate::source;
use crate::spool::read_rate::ReadRate;
use crate::spool::{IMAGE, PART};
use crate::volume::input::{Location, ReadFrom};
use crate::volume::manifest::Manifest;

pub const LAYOUT: &str = "layout.json";

/// In a slot, an empty file that says that the draft has its omitted chunks.
pub const FILLED: &str = "filled";

/// Its text is the manifest's line, and a line for `omitted` if there is any.
pub struct Layout {
    pub manifest: Manifest,
    pub omitted: Omitted,
}

/// The pieces that cross no link. They make up whole chunks.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Omitted {
    /// Each destination has them in an earlier copy or a draft.
    #[serde(with = "runs")]
    pub reused: Pieces,
    #[serde(with = "runs")]
    pub holes: Pieces,
}

mod runs {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::transit::cut::Pieces;

    pub fn serialize<S: Serializer>(pieces: &Pieces, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(pieces.iter().map(|run| (run.start, run.end)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Pieces, D::Error> {
        let runs = Vec::<(u32, u32)>::deserialize(from)?.into_iter();
        Ok(runs
            .map(|(start, end)| start..end)
            .filter(|run| !run.is_empty())
            .collect())
    }
}

impl Omitted {
    pub fn all(&self) -> Pieces {
        self.reused.union(&self.holes).collect()
    }
}

impl Layout {
    pub fn cut(&self) -> Cut {
        Cut::of(&self.manifest.files).omitting(&self.omitted.all())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut text = self.manifest.to_bytes()?;
        if self.omitted != Omitted::default() {
            serde_json::to_writer(&mut text, &self.omitted).context(|| "write a layout")?;
        }
        Ok(text)
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let mut lines = text.split_inclusive(|&byte| byte == b'\n');
        let manifest = Manifest::parse(lines.next().unwrap_or_default())?;
        let omitted = lines.next().map(serde_json::from_slice).transpose();
        let omitted = omitted.context(|| "read a layout")?.unwrap_or_default();
        Ok(Self { manifest, omitted })
    }
}

/// None unless the slot has the layout with this hash.
pub fn read(slot: &Path, hash: &str) -> Result<Option<Layout>> {
    let text = disk::read(&slot.join(LAYOUT))?;
    let text = text.filter(|text| blake3::hash(text).to_hex().as_str() == hash);
    text.map(|text| Layout::parse(&text)).transpose()
}

pub fn insist(slot: &Path, hash: &str) -> Result<Layout> {
    read(slot, hash)?.ok_or_else(|| lost(&slot.join(LAYOUT), "is missing or wrong"))
}

/// Begins the volume again in this slot. Staged files stay.
pub fn clear(slot: &Path) -> Result<()> {
    disk::remove_file(&slot.join(LAYOUT))?;
    disk::remove_file(&slot.join(Origin::NAME))?;
    discard_draft(slot)
}

pub fn write(slot: &Path, text: &[u8]) -> Result<()> {
    disk::write_whole(&slot.join("layout.part"), &slot.join(LAYOUT), &[text])
}

pub fn discard_draft(slot: &Path) -> Result<()> {
    Journal::remove(slot)?;
    if let Ok(Some(Place::Landing { directory, .. })) = Place::load(slot) {
        // Its disk may be the reason for giving it up. Release tries again.
        let _ = disk::remove_tree(&directory);
    }
    let mut names = [Place::NAME, FILLED, PART, IMAGE].into_iter();
    names.try_for_each(|name| disk::remove_file(&slot.join(name)))
}

/// A small file in a slot.
pub trait Note: Serialize + DeserializeOwned {
    const NAME: &str;

    fn load(slot: &Path) -> Result<Option<Self>> {
        let path = slot.join(Self::NAME);
        let bytes = disk::read(&path)?;
        let note = bytes.map(|bytes| postcard::from_bytes(&bytes));
        note.transpose().map_err(|_| lost(&path, "is damaged"))
    }

    fn save(&self, slot: &Path) -> Result<()> {
        let path = slot.join(Self::NAME);
        let bytes = postcard::to_stdvec(self)
            .map_err(|error| Error::bad_request(format!("{}: {error}", path.display())))?;
        disk::write_whole(&path.with_extension("part"), &path, &[&bytes])
    }
}

/// Only at the first site of a route.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub files: Whereabouts,
    pub read_rate: Option<ReadRate>,
    /// What was known to be bad, and so takes no room in the layout.
    pub left_out: Vec<Failed>,
}

#[derive(Serialize, Deserialize)]
pub enum Whereabouts {
    Source {
        root: PathBuf,
        follow: bool,
    },
    Staged,
    Store {
        top: PathBuf,
        /// A file that shows the store to be there. Without it, every copy would seem lost.
        witness: PathBuf,
        locations: HashMap<u64, Result<Location, Failed>>,
    },
}

impl Note for Origin {
    const NAME: &str = "origin";
}

impl Origin {
    pub fn insist(slot: &Path) -> Result<Self> {
        Self::load(slot)?.ok_or_else(|| lost(&slot.join(Self::NAME), "is missing"))
    }
}

impl Whereabouts {
    pub fn open(&self, slot: &Path) -> Result<ReadFrom> {
        Ok(match self {
            Self::Source { root, follow } => ReadFrom::Source(source::open_root(root)?, *follow),
            Self::Staged => ReadFrom::Staged(source::open_staged(slot)?),
            Self::Store { top, witness, .. } if !witness.exists() => {
                let message = format!(
                    "{} is gone: its disk may be unmounted; mount it",
                    top.display()
                );
                return Err(Error::permanent(Code::StoreMissing, message));
            }
            Self::Store { top, locations, .. } => {
                ReadFrom::Store(disk::open(top)?, locations.clone())
            }
        })
    }
}

/// Where a site's draft is.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// An image in the slot.
    Spool,
    /// Out of sight in the store.
    Landing { directory: PathBuf, is_image: bool },
    /// With the other drafts of a shot that is still being written.
    Ahead { directory: PathBuf },
}

impl Note for Place {
    const NAME: &str = "place";
}

impl Place {
    pub fn directory<'a>(&'a self, slot: &'a Path) -> &'a Path {
        match self {
            Self::Spool => slot,
            Self::Landing { directory, .. } | Self::Ahead { directory } => directory,
        }
    }

    pub fn is_image(&self) -> bool {
        matches!(self, Self::Spool | Self::Landing { is_image: true, .. })
    }

    /// The draft that is there.
    pub fn open(&self, slot: &Path, layout: &Layout) -> Result<Draft> {
        let draft = Draft::open(layout.cut().into(), self.directory(slot), self.is_image())?;
        let names = layout
            .manifest
            .files
            .iter()
            .map(|file| ahead::name(&file.key));
        Ok(match self {
            Self::Ahead { .. } => draft.named(names.collect()),
            _ => draft,
        })
    }
}
