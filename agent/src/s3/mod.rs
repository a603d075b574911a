//! The S3 client for stores. Sources are staged by s5cmd instead.

pub mod body;
pub mod bucket;
pub mod download;
pub mod errors;
pub mod list;
pub mod login;
pub mod objects;
pub mod paths;
pub mod request;
pub mod tls;
pub mod transport;
pub mod upload;
