"""The baseline app: Flower's FedAvg around the stock loop, with the model kept loaded."""

import functools

import numpy as np
from datasets import Dataset
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr_datasets.partitioner import DirichletPartitioner
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from stock import Stock
from transformers import AutoTokenizer

client = ClientApp()
server = ServerApp()
load_model = functools.cache(lambda name: Stock(name, "classification"))


@functools.cache
def load_table(model, file):
    tokenizer, table = AutoTokenizer.from_pretrained(model), Dataset.from_csv(file)
    return table.class_encode_column("category").map(
        lambda rows: tokenizer(rows["text"]), batched=True
    )


@functools.cache
def load_partitioner(model, file):
    partitioner = DirichletPartitioner(10, "category", 0.5)
    partitioner.dataset = load_table(model, file)
    return partitioner


def as_rows(table):
    return [([row["input_ids"]], None, row["category"]) for row in table]


@client.train()
def train(message, context):
    config = context.run_config
    stock = load_model(config["model"])
    set_peft_model_state_dict(stock.model, message.content["arrays"].to_torch_state_dict())
    table = load_partitioner(config["model"], config["data"]).load_partition(
        context.node_config["partition-id"]
    )
    rows = as_rows(table.select(np.random.permutation(len(table))[: config["max-local-examples"]]))
    size = config["batch-size"]
    stock.train([rows[start : start + size] for start in range(0, len(rows), size)], size, 1e-3)
    arrays = ArrayRecord(get_peft_model_state_dict(stock.model))
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": len(table)})})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    config = context.run_config
    stock = load_model(config["model"])
    rows = as_rows(load_table(config["model"], config["eval-data"]))

    def evaluate(server_round, arrays):
        set_peft_model_state_dict(stock.model, arrays.to_torch_state_dict())
        return MetricRecord({"loss": stock.evaluate(rows, 16) / len(rows)})

    strategy = FedAvg(
        fraction_train=config["fraction-train"], fraction_evaluate=0, min_available_nodes=10
    )
    start = ArrayRecord(get_peft_model_state_dict(stock.model))
    strategy.start(grid, start, config["num-server-rounds"], evaluate_fn=evaluate)
