//! Which version of a file or a shot the source had at a given time.

/// `versions` are in the order of their sequences, each with its sequence and its mtime.
///
/// A version counts from its mtime, unless a scan saw the one before it later than that. Then
/// its mtime was set back, and it counts from the scan that found it.
pub fn choose<T>(versions: impl IntoIterator<Item = (u64, i64, T)>, moment: i64) -> Option<T> {
    let (mut chosen, mut last, mut seen_at) = (None, None, i64::MIN);
    for (sequence, mtime_ns, version) in versions {
        let (found_at, written_at) = (sequence as i64, mtime_ns / 1000);
        // A repair brings the same revision again.
        if let Some(earlier) = last.replace(found_at).filter(|&last| last != found_at) {
            seen_at = earlier;
        }
        if found_at <= moment || (seen_at < written_at && written_at <= moment) {
            chosen = Some(version);
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn a_version_counts_from_its_mtime_unless_that_was_set_back() {
        let versions = [(20, 10_000, 'a'), (40, 30_000, 'b'), (60, 5_000, 'c')];
        let at = |moment| choose(versions, moment);
        let expected = [None, Some('a'), Some('b'), Some('b'), Some('c')];
        assert_eq!([9, 10, 30, 59, 60].map(at), expected);
    }
}
