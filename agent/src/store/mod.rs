//! Stores: permanent, verified copies. docs/internals/volume-format.md has their layout.
//!
//! # Write order
//!
//! `publish` checks every hash, keeps what it replaces in `superseded/`, moves the files into
//! place, and writes the receipt. It syncs after each of these steps, so a path always holds a
//! complete file, old or new. It holds the source's lock once the hashes are checked, and stops if
//! a receipt that may have a newer revision is damaged. Identical content is never superseded. In
//! S3, each write is conditional on what was found at its path, and is read back.
//!
//! After a kill, publishing again finishes the job. A scratch directory never holds the only copy
//! of anything. A shot's folder may be newer than its record until the next `reveal`. On NFS it may
//! instead be in `assembly/<source>/parked-<hash>/`, from where the next `reveal` puts it back.
//! A repair changes the volume of a shot's file, and so writes the shot's record again.
//!
//! # A file and a directory of one name
//!
//! If the file `a` came first, it is renamed when the directory `a` arrives, so the order makes no
//! difference. Only a file that a receipt names is renamed. Anything else stays, and the
//! directory's files fail. If all of a directory's files have left the source, a file or symlink
//! can take its name. The directory then moves to `superseded/`, and the receipts list its files
//! as `failed`.
//!
//! # Files that only shotrelay reads
//!
//! - `publish-<source>.lock` and `.scratch-*` exist during a write. For S3, locks are in the spool.
//! - `identity.json` has `sequences`, each source's highest sequence in the store. Until a catalog
//!   has claimed the store, the receipts' names give them.
//! - `rules.json` has `format`, `content` and the content's `sha256`. The format is 2 if a rule has
//!   `details`, which is its whole selection as JSON, and otherwise 1. `content` has `backfills`
//!   (each with `state` and `changed_at`), `configured` (rules that are not restored), `stores`
//!   (each site's store id) and `suspects` (volumes that had damage).
//! - In `assembly/`, each file's name has the prefix `%shotrelay%file-`.
//! - `superseded/<source>/<volume>/` keeps the shot records of the directories that the volume
//!   replaced in `records/`, and its damaged receipt as `receipt-<random>.jsonl`.

pub mod adopt;
pub mod backend;
pub mod bases;
pub mod damage;
pub mod drafts;
pub mod identity;
pub mod landing;
pub mod layout;
pub mod one_disk;
pub mod owner;
pub mod publish;
pub mod read;
pub mod receipts;
pub mod released;
pub mod retire;
pub mod reveal;
pub mod settings;
pub mod shots;
pub mod stored;
pub mod superseded;
