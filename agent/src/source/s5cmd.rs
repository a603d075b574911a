//! What to say to s5cmd, and what its complaints mean.

use serde::Deserialize;

use crate::error::Error;

/// s5cmd names its temporary files by adding digits, so a bare id could be taken for one.
const WHOLE: &str = ".whole";

/// Global flags, which the caller's may override. With the default of ten retries a dead
/// endpoint takes minutes to show.
pub const FLAGS: [&str; 5] = ["--json", "--log", "error", "--retry-count", "3"];

/// The id of a finished download with this file name.
pub fn whole_id(name: &str) -> Option<u64> {
    name.strip_suffix(WHOLE)?.parse().ok()
}

/// Why s5cmd can't fetch this key in any way, if that is so.
pub fn refusal(key: &[u8]) -> Option<&'static str> {
    if key.last().is_none_or(|&last| last == b'/') {
        Some("s5cmd can't fetch an object that has data and a key that ends in /; rename it")
    } else if key.contains(&0) {
        Some("s5cmd can't fetch a key that has a NUL byte; rename it")
    } else {
        None
    }
}

/// The words of the command that fetches one object into the current directory.
pub fn copy(bucket: &str, key: &[u8], id: u64) -> Vec<Vec<u8>> {
    vec![
        "cp".into(),
        "--raw".into(),
        [b"s3://", bucket.as_bytes(), b"/", key].concat(),
        format!("{id}{WHOLE}").into(),
    ]
}

/// The words as a line of a command file. None if they need an invocation of their own.
pub fn line(words: &[Vec<u8>]) -> Option<String> {
    let quote = |word: &Vec<u8>| {
        let word = str::from_utf8(word)
            .ok()
            .filter(|word| !word.contains(['\n', '\r']))?;
        Some(format!("'{}'", word.replace('\'', r"'\''")))
    };
    Some(
        words
            .iter()
            .map(quote)
            .collect::<Option<Vec<_>>>()?
            .join(" ")
            + "\n",
    )
}

#[derive(Debug)]
pub enum Complaint {
    /// About one object, and no reason to stop.
    Object {
        id: u64,
        reason: String,
        denied: bool,
    },
    /// About the endpoint, the credentials or this node.
    General(Error),
}

/// Error codes that no retry mends, and what does.
const PERMANENT: &[(&[&str], &str)] = &[
    (
        &[
            "InvalidAccessKeyId",
            "SignatureDoesNotMatch",
            "InvalidToken",
            "InvalidClientTokenId",
            "InvalidSecurity",
            "AccountProblem",
            "AllAccessDisabled",
        ],
        "correct the source's credentials",
    ),
    (
        &[
            "NoCredentialProviders",
            "SharedCredsLoad",
            "EmptyStaticCreds",
        ],
        "give the source credentials, or set anonymous = true",
    ),
    (
        &["NoSuchBucket", "InvalidBucketName"],
        "correct the source's url",
    ),
    (
        &[
            "AuthorizationHeaderMalformed",
            "BucketRegionError",
            "PermanentRedirect",
            "MissingRegion",
        ],
        "correct the source's region",
    ),
    (&["RequestTimeTooSkewed"], "set this node's clock"),
    (&["Incorrect Usage"], "use s5cmd 2.3, and check its flags"),
];

/// Codes that come with a 4xx status and still pass. A new attempt brings a new token.
const PASSING: &[&str] = &[
    "ExpiredToken",
    "RequestTimeout",
    "SlowDown",
    "SerializationError",
];

/// Reads one line of s5cmd's output. None if it isn't an error.
pub fn complaint(line: &str) -> Option<Complaint> {
    #[derive(Deserialize)]
    struct Report {
        #[serde(default)]
        command: String,
        error: Option<String>,
    }
    let (command, error) = match serde_json::from_str(line) {
        Ok(Report { command, error }) => (command, error?),
        Err(_) if line.starts_with("Incorrect Usage") => (String::new(), line.trim().to_owned()),
        Err(_) => return None,
    };
    let code = error.split(':').next().unwrap_or_default();
    let reason = error.split(", request id:").next().unwrap_or_default();
    let mend = PERMANENT
        .iter()
        .find(|(codes, _)| codes.contains(&code))
        .map(|(_, mend)| *mend);
    let mend = mend.or(error
        .contains(" x509: ")
        .then_some("check the endpoint's certificate"));
    if let Some(mend) = mend {
        return Some(Complaint::General(Error::permanent(format!(
            "s5cmd: {reason}; {mend}"
        ))));
    }

    let status = reason
        .rsplit_once("status code: ")
        .and_then(|(_, rest)| rest.parse::<u16>().ok());
    let refused = matches!(status, Some(400..500)) && !matches!(status, Some(408 | 429));
    Some(match command.rsplit(' ').next().and_then(whole_id) {
        Some(id) if refused && !PASSING.contains(&code) => {
            let archived = code == "InvalidObjectState";
            let mend = if archived {
                "; it is archived, so restore it at the source"
            } else {
                ""
            };
            let denied = status == Some(403) && !archived;
            Complaint::Object {
                id,
                reason: format!("{reason}{mend}"),
                denied,
            }
        }
        _ => Complaint::General(Error::passing(format!("s5cmd: {reason}"))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    fn verdict(error: &str) -> Option<Kind> {
        let line = serde_json::json!({"command": "cp s3://b/a 9.whole 7.whole", "error": error});
        match complaint(&line.to_string()).unwrap() {
            Complaint::General(error) => Some(error.kind),
            Complaint::Object { id, .. } => {
                assert_eq!(id, 7);
                None
            }
        }
    }

    #[test]
    fn errors_are_sorted_by_their_code_and_not_by_words_in_a_key() {
        for (error, expected) in [
            (
                "NoSuchKey: gone status code: 404, request id: x, host id:",
                None,
            ),
            (
                "SlowDown: wait status code: 503, request id: x, host id:",
                Some(Kind::Passing),
            ),
            (
                "ExpiredToken: old status code: 400, request id: x, host id:",
                Some(Kind::Passing),
            ),
            (
                "InvalidAccessKeyId: who status code: 403, request id:",
                Some(Kind::Permanent),
            ),
            (
                "RequestError: Get \"http://h/NoSuchBucket\": refused",
                Some(Kind::Passing),
            ),
            (
                "write 7.whole123: no space left on device",
                Some(Kind::Passing),
            ),
        ] {
            assert_eq!(verdict(error), expected, "{error}");
        }
    }
}
