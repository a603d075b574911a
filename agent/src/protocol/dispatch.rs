//! The table of operations.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

use super::Call;
use crate::error::{Code, Error, Result};
use crate::{audit, engine, get, mounts, records, site, source, spool, store, volume};

pub fn dispatch(op: &str, args: &str, call: &Call) -> Result<Box<RawValue>> {
    let request = Request { op, args, call };
    match op {
        "prepare" => request.to(site::prepare),
        "inspect" => request.to(site::inspect),
        "mark" => request.to(mounts::mark),
        "sees" => request.to(mounts::sees),
        "list" => request.to(source::list),
        "children" => request.to(source::children),
        "stage" => request.to(source::stage),
        "pack" => request.to(volume::pack),
        "hash" => request.to(volume::hash),
        "claim" => request.to(store::owner::claim),
        "publish" => request.to(store::publish),
        "retire" => request.to(store::retire::retire),
        "reveal" => request.to(store::reveal),
        "adopt" => request.to(store::adopt),
        "find" => request.to(store::find),
        "read" => request.to(store::read),
        "scratch" => request.to(get::scratch),
        "keep" => request.to(get::keep),
        "expect" => request.to(spool::tool::expect),
        "accept" => request.to(spool::tool::accept),
        "run" => request.to(spool::tool::run),
        "release" => request.to(spool::release),
        "engine_open" => request.to(engine::open),
        "engine_send" => request.to(engine::send),
        "engine_receive" => request.to(engine::receive),
        "engine_rate" => request.to(engine::rate),
        "engine_stop" => request.to(engine::stop),
        "disk_probe" => request.to(engine::disk_probe),
        _ if op.starts_with("audit") => audit::dispatch(&request),
        _ if op.starts_with("records") => records::dispatch(&request),
        _ => request.unknown(),
    }
}

pub struct Request<'a> {
    pub op: &'a str,
    args: &'a str,
    call: &'a Call,
}

impl Request<'_> {
    pub fn unknown(&self) -> Result<Box<RawValue>> {
        Err(Error::permanent(
            Code::NotUnderstood,
            format!("the agent has no operation {:?}", self.op),
        ))
    }

    pub fn to<A: DeserializeOwned, R: Serialize>(
        &self,
        handler: fn(A, &Call) -> Result<R>,
    ) -> Result<Box<RawValue>> {
        let op = self.op;
        let args = serde_json::from_str(self.args).map_err(|error| {
            Error::permanent(
                Code::NotUnderstood,
                format!("bad arguments for {op}: {error}"),
            )
        })?;
        to_raw_value(&handler(args, self.call)?).map_err(|error| {
            Error::permanent(
                Code::Bug,
                format!("cannot send the result of {op}: {error}"),
            )
        })
    }
}
