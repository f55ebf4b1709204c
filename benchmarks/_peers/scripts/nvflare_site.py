"""A site in NVFlare, through its Client API."""

import nvflare.client as flare
import trial
from network import Network

flare.init()
model, number = Network(), int(flare.get_site_name().removeprefix("site-")) - 1
while flare.is_running():
    received = flare.receive()
    model.load_state_dict(received.params)
    rows = trial.train(model, number, received.current_round + 1)
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": rows}))
