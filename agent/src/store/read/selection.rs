//! The part of a source that `find` is asked for.

use std::collections::HashSet;

use regex_lite::{Regex, RegexBuilder};
use serde::{Deserialize, Deserializer, de};

use crate::volume::key::Key;
use crate::volume::revision::Revision;

/// None means any. All the parts that are given must match.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Selection {
    campaigns: Option<HashSet<Key>>,
    /// Ranges, with both ends.
    shots: Option<Vec<(i64, i64)>>,
    /// Only the files without a shot.
    shotless: bool,
    diagnostics: Option<Pattern>,
    /// A key must be one of these, or match the pattern.
    keys: Option<(HashSet<Key>, Option<Pattern>)>,
    /// Their groups give a file's shot and diagnostic, whatever it was packed with.
    numbering: Vec<Pattern>,
    /// They apply only to files without a shot, which may share a volume with others.
    pub mixed: bool,
}

struct Pattern(Regex);

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut builder = RegexBuilder::new(&String::deserialize(from)?);
        let built = builder.dot_matches_new_line(true).build();
        built.map(Self).map_err(de::Error::custom)
    }
}

impl Pattern {
    fn matches(&self, text: &[u8]) -> bool {
        self.0.is_match(&String::from_utf8_lossy(text))
    }
}

impl Selection {
    pub fn has_numbering(&self) -> bool {
        !self.numbering.is_empty()
    }

    /// Its source may have been scanned with a layout that read its key differently.
    pub fn number(&self, file: &mut Revision) {
        if !self.has_numbering() || self.mixed && file.shot.is_some() {
            return;
        }
        let key = String::from_utf8_lossy(&file.key);
        let found = self.numbering.iter().find_map(|one| one.0.captures(&key));
        let group = |name| Some(found.as_ref()?.name(name)?.as_str());
        if found.is_some() || !self.mixed {
            file.shot = group("shot").and_then(|shot| shot.parse().ok());
            file.diagnostic = group("diagnostic").map(|name| Key(name.into()));
        }
    }

    pub fn has_campaign(&self, campaign: Option<&Key>) -> bool {
        (self.campaigns.as_ref()).is_none_or(|all| campaign.is_some_and(|one| all.contains(one)))
    }

    pub fn has_shot(&self, shot: Option<i64>) -> bool {
        match shot {
            Some(shot) => !self.shotless && self.meets(shot, shot),
            None => self.shots.is_none(),
        }
    }

    /// Whether any shot from `first` to `last` may be selected.
    pub fn meets(&self, first: i64, last: i64) -> bool {
        let meets = |range: &(i64, i64)| range.0.max(first) <= range.1.min(last);
        self.shots.as_ref().is_none_or(|all| all.iter().any(meets))
    }

    /// The selected shots, if they are few.
    pub fn few_shots(&self) -> Option<Vec<i64>> {
        let ranges = self.shots.as_ref()?.iter();
        let shots = Vec::from_iter(ranges.flat_map(|&(first, last)| first..=last).take(1001));
        (shots.len() <= 1000).then_some(shots)
    }

    pub fn has(&self, file: &Revision) -> bool {
        let matches = |pattern: &Option<Pattern>, text: Option<&Key>| {
            pattern
                .as_ref()
                .zip(text)
                .is_some_and(|(p, text)| p.matches(text))
        };
        self.has_shot(file.shot)
            && (self.diagnostics.is_none() || matches(&self.diagnostics, file.diagnostic.as_ref()))
            && (self.keys.as_ref()).is_none_or(|(keys, glob)| {
                keys.contains(&file.key) || matches(glob, Some(&file.key))
            })
    }
}
