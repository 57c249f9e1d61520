from .api.check import check as check
from .api.examples import init as init
from .api.mirroring import sync as sync
from .api.mirroring import ui as ui
from .api.models import load_model as load_model
from .api.payout import payout as payout
from .api.plan import plan as plan
from .api.reading import export as export
from .api.reading import status as status
from .api.rename import rename as rename
from .api.reporting import figures as figures
from .api.reporting import report as report
from .api.run import rerun as rerun
from .api.run import run as run
from .api.summaries import dictionary as dictionary
from .api.summaries import summary as summary
from .api.tune import tune as tune
from .api.value import value as value
from .api.verify import verify as verify
from .api.vertical import vertical_payout as vertical_payout
from .errors import InputError as InputError
from .games.division import divide as divide

__version__: str
