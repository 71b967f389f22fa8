"""Nodes in this process, with their own folders and keys, and a server that a test plays."""

import numpy as np
import tiny

from subspace_fl.client.home import Home
from subspace_fl.client.node import Node
from subspace_fl.config.formats import FORMAT
from subspace_fl.deploy import node_kit, server_kit
from subspace_fl.experiment import prepare, privacy, settle
from subspace_fl.model.lora import LoraModel
from subspace_fl.transport import wire
from subspace_fl.transport.messages import Briefing, Request, Summing
from subspace_fl.transport.wire import Ask


class Sites:
    def __init__(self, folder, config, names, **settings):
        self.folder, self.names = folder, list(names)
        settled = prepare(config)[0].config.as_dict()
        config = config.replace(
            data="demo",
            eval_data="",
            **{key: settled[key] for key in ("task", "labels", "label-range")},
        )
        recipe = settle(config)
        model = LoraModel(recipe.model)
        self.start = model.new_adapter(config.lora.rank, seed=0)
        plan = privacy.make_plan(recipe.config) if config.privacy.is_on else None
        keys = recipe.config.as_dict()
        self.briefing = Briefing("0" * 32, keys, FORMAT, model.fingerprint, "", plan)
        self.request = Request(
            0, 1, self.start, evaluate=self.start, summing=Summing(singular_values_in="a")
        )
        self.gradients = recipe.private_tensors(model, self.request.objective) if plan else []
        self.tallies = recipe.task.tally_names
        self.size = self.request.layout(self.tallies, self.gradients).size

        server_kit.prepare(folder / "server", "localhost", 1, 2)
        self.kit, cards = server_kit.ServerKit(folder / "server"), []
        for seed, name in enumerate(names):
            data = tiny.write_jsonl(
                folder / f"{name}.jsonl", tiny.rows(config.basics.task, 20 + seed, seed)
            )
            own = {"data": data, "model": config.basics.model} | settings.get(name, {})
            own |= {"task": "text"} if config.basics.task == "text" else {}
            cards.append(
                node_kit.join(folder / "server/invitation.json", folder / name, name, own, [])
            )
        self.kit.admit(cards)
        for name in names:
            node_kit.pin(Home(folder / name), self.kit.roster)
            if not plan:
                self.edit(name, "epsilon = 4.0", 'epsilon = "none"')
        self.nodes = {name: Node(folder / name) for name in names}

    def edit(self, name, old, new):
        file = self.folder / name / "node.toml"
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def call(self, packets):
        return {name: self.nodes[name].answer(packet) for name, packet in packets.items()}

    def ask(self, name, step, **fields):
        ask = Ask(**{"step": step, "briefing": self.briefing} | fields)
        return wire.read_answer(self.nodes[name].answer(wire.pack(ask)))

    def send(self, name, request, step, **fields):
        packet = self.nodes[name].answer(
            wire.pack(*wire.Packer(self.briefing).ask(request, step, **fields))
        )
        return wire.read_answer(packet), np.frombuffer(
            packet.arrays, "<i8"
        ) if step == "mask" else packet.arrays

    def terms(self, request):
        return wire.terms_of(*wire.Packer(self.briefing).ask(request, "mask"))

    def advertise(self, names=None):
        return [
            self.ask(n, "advertise", terms=self.terms(self.request)).advert
            for n in names or self.names
        ]

    def share(self, adverts):
        return {
            advert.name: self.ask(advert.name, "share", adverts=adverts).boxes for advert in adverts
        }

    def mask(self, name, boxes):
        own = {sender: sent[name] for sender, sent in boxes.items() if sender != name}
        return self.send(name, self.request, "mask", boxes=own)

    def up_to_masks(self):
        adverts = self.advertise()
        boxes = self.share(adverts)
        return adverts, {name: self.mask(name, boxes)[1] for name in self.names}

    def plain(self, name):
        """A node's vector without masks, from a twin whose operator allows that."""
        self.edit(name, "unmasked = false", "unmasked = true")
        packet = Node(self.folder / name).answer(
            wire.pack(*wire.Packer(self.briefing).ask(self.request))
        )
        self.edit(name, "unmasked = true", "unmasked = false")
        return np.frombuffer(packet.arrays, "<i8")
