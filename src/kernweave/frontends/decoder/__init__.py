"""The frontend for language models in Hugging Face's layout: a config.json and safetensors.

These files hold no graph, so this frontend builds one from the config. The graph is one step, which
takes some tokens and the model's state, and serves prefill and decoding alike.

There are no operators to convert. Each family of models has a file in families/, which reads the
family's options and says how its layers differ from those of config.py. The blocks that families
share are in attention.py, delta_net.py and feed_forward.py. Each block is a record of sizes, and
calling it adds its nodes to a step.

QSA, in these modules, is the sparse attention of the qwen4 families: an indexer chooses the blocks
of the KV cache that each token attends to.
"""
