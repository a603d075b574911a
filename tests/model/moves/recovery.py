"""Every cause is fixed, and then a sync must succeed. Otherwise refusing all work would pass."""

from tests.model.layouts import WANTED_SHOTS
from tests.model.moves import catalog, commands, source, store
from tests.model.moves.registry import move


@move(1)
def recover(model):
    """What docs/catalog.md and docs/audit.md tell an operator to do."""
    for fix in (store.mount, store.move_folder_back, source.remove_links_out):
        fix(model)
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
    if problems := _sync(model):
        model.fault("a sync fails though every cause is fixed", problems[:3])
    return True


def _sync(model):
    """Returns why it failed."""
    answer = commands.run_sync(model, "--yes")
    model.check()
    problems = [problem for problem in answer.json.get("problems", ()) if problem["blocking"]]
    return (problems or ["see above"]) if answer.status else []


def _rebuild(model):
    for site in catalog.run_rebuild(model).json.get("sites", ()):
        model.check()
        for record in site["unusable"]:
            with model.harming(site["site"]) as damaged:
                damaged.remove(damaged.inside(record["path"]))
            model.say(f"{site['site']}: {record['path']} is moved out of the store")
