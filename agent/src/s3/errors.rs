//! What S3's error answers mean.

use serde::Deserialize;

use crate::error::{Code, Error, Outcome, Result};

/// Why something could not be done.
#[derive(Clone)]
pub enum Stop {
    /// It concerns one object, and the others may be fine.
    Object(Error),
    Call(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Call(error)
    }
}

impl From<Stop> for Error {
    fn from((Stop::Object(error) | Stop::Call(error)): Stop) -> Self {
        error
    }
}

pub fn outcome<T>(result: Result<T, Stop>) -> Result<Outcome<T>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Stop::Object(error)) => Ok(Err(error)),
        Err(Stop::Call(error)) => Err(error),
    }
}

/// An error answer. Its code is empty after HEAD, and from a server that isn't S3.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Refusal {
    #[serde(skip)]
    pub status: u16,
    pub code: String,
    message: String,
    /// The bucket's, if the server tells it.
    pub region: Option<String>,
}

const EXPIRED: &[&str] = &["ExpiredToken", "TokenRefreshRequired"];
const WRONG_CREDENTIALS: &[&str] = &[
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "AccountProblem",
    "AllAccessDisabled",
];
const TEMPORARY: &[&str] = &[
    "RequestTimeout",
    "SlowDown",
    "BadDigest",
    "IncompleteBody",
    "OperationAborted",
    "ConditionalRequestConflict",
];

impl Refusal {
    pub fn parse(status: u16, body: &[u8]) -> Self {
        let parsed = quick_xml::de::from_reader(body).unwrap_or_default();
        Self { status, ..parsed }
    }

    fn is(&self, codes: &[&str]) -> bool {
        codes.contains(&&*self.code)
    }

    pub fn is_temporary(&self) -> bool {
        matches!(self.status, 408 | 429 | 500 | 502..) || self.is(TEMPORARY)
    }

    pub fn blames_credentials(&self) -> bool {
        self.is(EXPIRED) || self.is(WRONG_CREDENTIALS)
    }

    /// Some servers say no more than this of a token that has expired.
    pub fn is_denial(&self) -> bool {
        matches!(self.status, 401 | 403) && self.code != "InvalidObjectState"
    }

    pub fn describe(&self) -> String {
        let words = format!("{} {} {}", self.status, self.code, self.message);
        let words = words.chars().filter(|c| !c.is_control()).take(300);
        format!(
            "S3 answers {}",
            String::from_iter(words).trim_end_matches([' ', '.'])
        )
    }

    /// `place` is the url of what was asked for.
    pub fn stop(&self, place: &str) -> Stop {
        let say = |fix: &str| format!("{place}: {}; {fix}", self.describe());
        let call = |code, fix| Stop::Call(Error::permanent(code, say(fix)));
        let object = |code, fix| Stop::Object(Error::permanent(code, say(fix)));
        match (self.status, &*self.code) {
            _ if self.is(EXPIRED) => Stop::Call(Error::temporary(
                Code::S3Denied,
                say("renew the store's credentials"),
            )),
            _ if self.is(WRONG_CREDENTIALS) => {
                call(Code::S3Denied, "correct the store's credentials")
            }
            (_, "NoSuchBucket" | "InvalidBucketName") => call(
                Code::S3Refused,
                "make the bucket, or correct the site's store",
            ),
            (_, "AuthorizationHeaderMalformed" | "PermanentRedirect") => {
                call(Code::S3Refused, "correct store_region")
            }
            (_, "RequestTimeTooSkewed") => call(Code::S3Refused, "set this node's clock"),
            (_, "InvalidObjectState") => {
                object(Code::Archived, "it is archived, so restore it in the store")
            }
            (_, "NoSuchKey") => object(Code::Missing, "it is missing from the store"),
            (412, _) | (_, "PreconditionFailed" | "NoSuchUpload") => Stop::Object(changed(place)),
            (416, _) => object(Code::Corrupt, "it is shorter than it should be"),
            (401 | 403, _) => object(
                Code::S3Denied,
                "let the store's credentials list, get and put objects there, and abort uploads",
            ),
            (_, "") => call(Code::S3Refused, "check store_endpoint_url and store_region"),
            _ => object(Code::S3Refused, "check that object and the server"),
        }
    }
}

pub fn changed(place: &str) -> Error {
    let message = format!("{place} was written by someone else meanwhile; try again");
    Error::temporary(Code::Changed, message)
}
