//! What to say to s5cmd, and what its errors mean.

use rustix::io::Errno;
use serde::Deserialize;

use crate::error::{Code, Error};

/// s5cmd names its temporary files by adding digits, so a bare id could be taken for one.
const WHOLE: &str = ".whole";

/// Global flags, which the caller's may override. With the default of ten retries a dead
/// endpoint takes minutes to show.
pub const FLAGS: [&str; 5] = ["--json", "--log", "error", "--retry-count", "3"];

/// The name of a file that s5cmd is to write.
pub fn whole(id: u64) -> String {
    format!("{id}{WHOLE}")
}

/// The id of a finished download with this file name.
pub fn whole_id(name: &str) -> Option<u64> {
    name.strip_suffix(WHOLE)?.parse().ok()
}

/// s5cmd takes a key that ends in `/` for a folder, and no argument can hold a NUL.
pub fn can_fetch(key: &[u8]) -> bool {
    key.last().is_some_and(|&last| last != b'/') && !key.contains(&0)
}

/// The words of the command that fetches one object into the current directory.
pub fn copy(bucket: &str, key: &[u8], id: u64) -> Vec<Vec<u8>> {
    vec![
        "cp".into(),
        "--raw".into(),
        [b"s3://", bucket.as_bytes(), b"/", key].concat(),
        whole(id).into(),
    ]
}

/// The words as a line of a command file. None if they need an invocation of their own.
pub fn line<W: AsRef<[u8]>>(words: &[W]) -> Option<String> {
    let quote = |word: &W| {
        let word = str::from_utf8(word.as_ref())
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
pub enum Failure {
    /// About one object, and no reason to stop.
    Object(Refusal),
    /// About the endpoint or the credentials.
    General(Error),
    /// This node could not write a download.
    Node(Errno),
}

#[derive(Debug)]
pub struct Refusal {
    command: String,
    pub reason: String,
    pub code: Code,
    pub missing: bool,
}

impl Refusal {
    /// Of the file that was to be written.
    pub fn id(&self) -> Option<u64> {
        id_in(&self.command)
    }
}

fn id_in(command: &str) -> Option<u64> {
    whole_id(command.strip_prefix("cp ")?.rsplit(' ').next()?)
}

#[derive(Deserialize)]
struct Report {
    #[serde(default)]
    command: String,
    error: Option<String>,
}

/// The id in a line that tells of a 5xx answer or a body cut short. The server is there, so the
/// fault may be that object's alone.
pub fn botched(line: &str) -> Option<u64> {
    let Report { command, error } = serde_json::from_str(line).ok()?;
    let error = error?;
    let answered = matches!(status(reason(&error)), Some(500..)) || error == "unexpected EOF";
    id_in(&command).filter(|_| answered)
}

fn reason(error: &str) -> &str {
    error.split(", request id:").next().unwrap_or_default()
}

fn status(reason: &str) -> Option<u16> {
    reason.rsplit_once("status code: ")?.1.parse().ok()
}

/// Error codes that no retry fixes, and what does.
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

/// Codes that come with a 4xx status and are still temporary. A new attempt brings a new token.
const TEMPORARY: &[&str] = &[
    "ExpiredToken",
    "RequestTimeout",
    "SlowDown",
    "SerializationError",
];

/// Go's words for the errors of a disk.
const NODE_ERRORS: [(&str, Errno); 3] = [
    (": no space left on device", Errno::NOSPC),
    (": disk quota exceeded", Errno::DQUOT),
    (": read-only file system", Errno::ROFS),
];

/// Reads one line of s5cmd's output. None if it isn't an error.
pub fn failure(line: &str) -> Option<Failure> {
    let (command, error) = match serde_json::from_str(line) {
        Ok(Report { command, error }) => (command, error?),
        Err(_) if line.starts_with("Incorrect Usage") => (String::new(), line.trim().to_owned()),
        Err(_) => return None,
    };
    // Only the end counts, because a key can contain any text.
    if let Some(&(_, errno)) = NODE_ERRORS.iter().find(|(text, _)| error.ends_with(text)) {
        return Some(Failure::Node(errno));
    }
    let code = error.split(':').next().unwrap_or_default();
    let reason = reason(&error);
    let advice = PERMANENT
        .iter()
        .find(|(codes, _)| codes.contains(&code))
        .map(|(_, advice)| *advice);
    let advice = advice.or(error
        .contains(" x509: ")
        .then_some("check the endpoint's certificate, and name its CA in AWS_CA_BUNDLE or the profile's ca_bundle"));
    if let Some(advice) = advice {
        let code = match status(reason) {
            Some(401 | 403) => Code::S3Denied,
            _ => Code::S3Refused,
        };
        return Some(Failure::General(Error::permanent(
            code,
            format!("s5cmd: {reason}; {advice}"),
        )));
    }

    let status = status(reason);
    let refused = matches!(status, Some(400..500)) && !matches!(status, Some(408 | 429));
    let missing = status == Some(404);
    if !refused || TEMPORARY.contains(&code) {
        return Some(Failure::General(Error::temporary(
            Code::S3Unavailable,
            format!(
                "s5cmd: {reason}; if this lasts, check the network and the source's server, and set HTTPS_PROXY in the site's environment if the node needs a proxy"
            ),
        )));
    }
    let archived = code == "InvalidObjectState";
    Some(Failure::Object(Refusal {
        command,
        reason: match archived {
            true => format!("{reason}; it is archived, so restore it at the source"),
            false => reason.into(),
        },
        code: match status {
            _ if archived => Code::Archived,
            _ if missing => Code::Gone,
            Some(401 | 403) => Code::S3Denied,
            _ => Code::S3Refused,
        },
        missing,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    fn verdict(error: &str) -> Option<Kind> {
        let line = serde_json::json!({"command": "cp s3://b/a 9.whole 7.whole", "error": error});
        match failure(&line.to_string()).unwrap() {
            Failure::General(error) => Some(error.kind),
            Failure::Node(errno) => Some(Error::io("write", &errno.into()).kind),
            Failure::Object(refusal) => {
                assert_eq!(refusal.id(), Some(7));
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
                Some(Kind::Temporary),
            ),
            (
                "ExpiredToken: old status code: 400, request id: x, host id:",
                Some(Kind::Temporary),
            ),
            (
                "InvalidAccessKeyId: who status code: 403, request id:",
                Some(Kind::Permanent),
            ),
            (
                "RequestError: Get \"http://h/NoSuchBucket\": refused",
                Some(Kind::Temporary),
            ),
            (
                "write 7.whole123: no space left on device",
                Some(Kind::Temporary),
            ),
        ] {
            assert_eq!(verdict(error), expected, "{error}");
        }
    }
}
