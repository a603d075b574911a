"""Every cause is fixed, and then a sync must succeed. Otherwise refusing all work would pass."""

from tests.model.layouts import WANTED_SHOTS
from tests.model.moves import catalog, commands, source, store
from tests.model.moves.registry import move


@move(1)
def recover(model):
    """What the pages on recovery and repair in docs/how-to/ tell an operator to do."""
    for fix in (store.mount, store.move_folder_back, source.remove_links_out):
        fix(model)
    _free_reserved_names(model)
    if getattr(model.source, "rotten", None):
        source.put_back(model)
    if not any(model.layout.campaign(key) == model.layout.wanted for key in model.source.files):
        source.write_shot(model, WANTED_SHOTS[0])
    model.before_accident.clear()
    model.check()
    if model.oracle.unrebuilt:
        _rebuild(model)
    if not _sync(model):
        return True
    for site in model.stores:
        commands.run_audit(model, site, "--full", "--repair", "--yes")
        model.check()
    problems = _sync(model)
    if any(problem["code"] == "receipt" for problem in problems):
        # The catalog was rebuilt without that receipt, so no repair knows what it said.
        _rebuild(model)
        problems = _sync(model)
    if problems and _acknowledge_losses(model, problems):
        problems = _sync(model)
    if problems:
        model.fault("a sync fails though every cause is fixed", *map(_describe, problems[:8]))
    return True


def _free_reserved_names(model):
    """shotrelay leaves a person's folder alone, also where it has a file's second name."""
    for found in model.stores.values():
        for path in () if found.in_s3 else list(found.disk.rglob("%shotrelay%file-*")):
            if path.is_dir() and not path.is_symlink():
                path.rmdir()


def _describe(problem):
    return " ".join(str(problem.get(field)) for field in ("code", "site", "key", "reason"))


def _sync(model):
    """Returns why it failed."""
    answer = commands.run_sync(model, "--yes")
    model.check()
    problems = [problem for problem in answer.json.get("problems", ()) if problem["blocking"]]
    return (problems or [{"key": None}]) if answer.status else []


def _acknowledge_losses(model, problems):
    """Nothing repairs what has left the source, once moves have damaged all of its copies."""
    damaged = {site: {version for _, version in lost} for site, lost in model.destroyed.items()}
    sound, forgotten = set(), set()
    for site, copies in model.copies.items():
        for path, version in copies:
            if (site, path) in model.broken_images:
                damaged[site].add(version)
            elif not model.oracle.spoiled_records or _is_claimed(model, site, version):
                sound.add(version)
            else:
                forgotten.add(version)
    lost = forgotten.union(*damaged.values()) - sound
    keys = {key for key, _ in lost} - model.source.files.keys()
    replaced = {(site, key) for site, versions in damaged.items() for key, _ in versions}
    handles = [
        problem["handle"]
        for problem in problems
        if problem["key"] in keys
        or (problem.get("code") == "superseded" and (problem["site"], problem["key"]) in replaced)
    ]
    if handles:
        model.run("problems", "acknowledge", *handles, "--reason", "lost", "--until", "30d")
        model.acknowledged |= keys
    return handles


def _is_claimed(model, site, version):
    """A rebuilt catalog knows nothing of a copy whose receipt was spoiled."""
    return site in model.claims.files.get(version.key, {}).get("sites", ())


def _rebuild(model):
    for site in catalog.run_rebuild(model).json.get("sites", ()):
        model.check()
        for record in site["unusable"]:
            with model.harming(site["site"]) as damaged:
                damaged.remove(damaged.inside(record["path"]))
            model.say(f"{site['site']}: {record['path']} is moved out of the store")
