"""The frontend for language models in Hugging Face's layout: a config.json and safetensors.

These files hold no graph, so this frontend builds one from the config. The graph is one step, which
takes some tokens and the model's state, and serves prefill and decoding alike.

There are no operators to convert. A new model family or option goes in config.py. A new kind of
layer goes in a module like attention.py or feed_forward.py, and is called from importer.py.

QSA, in these modules, is the sparse attention of the qwen4 families: an indexer chooses the blocks
of the KV cache that each token attends to.
"""
