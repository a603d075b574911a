"""What the buttons do. Each writes to the catalog, and names what Airflow must then be asked.

The browser makes those calls to Airflow's own API, which checks the right to each and logs it. It
shows the action's message only if they succeed.
"""

from fastapi import APIRouter, Depends

from shotrelay.plugins.access import refuse_other_sites
from shotrelay.plugins.actions import problems, questions, sites, work

router = APIRouter(prefix="/actions", dependencies=[Depends(refuse_other_sites)])
for _module in (problems, questions, sites, work):
    router.include_router(_module.router)
