"""`shotrelay restore`."""

from shotrelay.admin.restore import Restore
from shotrelay.catalog.plan.outcomes import Outcome
from shotrelay.cli import foreground, output, session
from shotrelay.cli.commands import sync
from shotrelay.cli.commands.remove import Manner
from shotrelay.cli.commands.status import show_problems
from shotrelay.config import Config
from shotrelay.domain.selection import Selection


def restore(config: Config, source: str, site: str, selection: Selection, how: Manner) -> bool:
    config.site(site)
    foreground.check_runnable(config, source, [site])
    with session.foreground(config) as ctx:
        work = Restore(ctx, source, site, selection)
        most = config.sources[source].confirm_above
        if how.dry_run or not how.yes:
            lacking = work.preview()
            line = f"This would put back {lacking}: {work}. No file there is replaced."
            if how.dry_run and how.as_json:
                expected = Outcome(source, lacking.files, lacking.size, 0, {}, lacking.problems, 0)
                return sync.report(config, [expected], as_json=True)
            (output.show if how.dry_run else output.say)(line)
            if how.dry_run:
                show_problems(lacking.problems, len(lacking.problems))
                return not lacking.problems
            is_large = most is not None and lacking.size > most
            if lacking.files and not (
                output.agrees("Continue?") if output.can_ask() else not is_large
            ):
                output.say("Nothing was changed. To do this, add --yes.", style="yellow")
                return False
        results = foreground.deliver(ctx, [work.plan()])
    return sync.report(config, results, how.as_json)
