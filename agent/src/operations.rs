//! The table of operations.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

use crate::error::{Code, Error, Result};
use crate::protocol::Call;
use crate::site::{self, shared_mounts};
use crate::store::read::get;
use crate::{audit, engine, pack, rebuild, remove, renumber, restore, source, spool, store};

pub fn dispatch(op: &str, args: &str, call: &Call) -> Result<Box<RawValue>> {
    let request = Request { op, args, call };
    match op {
        "prepare" => request.to(site::prepare::prepare),
        "inspect" => request.to(site::prepare::inspect),
        "trial" => request.to(site::trial::trial),
        "mark" => request.to(shared_mounts::mark),
        "sees" => request.to(shared_mounts::sees),
        "list" => request.to(source::list),
        "children" => request.to(source::children),
        "stage" => request.to(source::stage),
        "lay_out" => request.to(pack::lay_out::lay_out),
        "pack" => request.to(pack::pack),
        "hash" => request.to(pack::hash::hash),
        "claim" => request.to(store::owner::claim),
        "publish" => request.to(store::publish::publish),
        "fingerprints" => request.to(store::bases::fingerprints),
        "keep_drafts" => request.to(store::drafts::keep),
        "retire" => request.to(store::retire::retire),
        "reveal" => request.to(store::reveal::reveal),
        "adopt" => request.to(store::adopt::adopt),
        "find" => request.to(store::read::find::find),
        "read" => request.to(store::read::read),
        "verify" => request.to(store::read::verify::verify),
        "remove_copies" => request.to(remove::copies::remove),
        "remove_superseded" => request.to(remove::superseded::remove),
        "look" => request.to(restore::look),
        "restore" => request.to(restore::restore),
        "scratch" => request.to(get::scratch),
        "keep" => request.to(get::keep),
        "expect" => request.to(spool::command_engine::expect),
        "accept" => request.to(spool::command_engine::accept),
        "run" => request.to(spool::command_engine::run),
        "release" => request.to(site::release::release),
        "engine_open" => request.to(engine::open),
        "engine_warm" => request.to(engine::warm),
        "engine_send" => request.to(engine::send),
        "engine_receive" => request.to(engine::receive),
        "engine_rate" => request.to(engine::rate),
        "engine_stop" => request.to(engine::stop),
        "disk_probe" => request.to(engine::disk_probe),
        "audit_list" => request.to(audit::list::list),
        "audit_read" => request.to(audit::read::read),
        "audit_shots" => request.to(audit::shots::shots),
        "audit_modes" => request.to(audit::modes::modes),
        "audit_receipt" => request.to(audit::rewrite_receipt::receipt),
        "audit_alone" => request.to(audit::standalone::serve),
        "records_rules" => request.to(rebuild::rules_copy::read),
        "records_write_rules" => request.to(rebuild::rules_copy::write),
        "records_amend" => request.to(rebuild::amend::amend),
        "records_renumber" => request.to(renumber::renumber),
        "records_holdings" => request.to(rebuild::holdings::list),
        _ => Err(Error::permanent(
            Code::NotUnderstood,
            format!(
                "the agent has no operation {op:?}; use the agent that came with this shotrelay"
            ),
        )),
    }
}

struct Request<'a> {
    op: &'a str,
    args: &'a str,
    call: &'a Call,
}

impl Request<'_> {
    fn to<A: DeserializeOwned, R: Serialize>(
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
