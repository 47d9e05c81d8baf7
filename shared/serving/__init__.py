"""Model inference for any domain: a chat client, the servers behind it, and an in-process sampler.

    model = ServedModel.open(ServerOptions("Qwen/Qwen3-8B"), params := SamplingParams(temperature=0))
    async with model.connect(Path("server.log")) as client:
        reply = await client.complete(ChatRequest([{"role": "user", "content": "Hello"}], params))

That starts a server, unless the options name an endpoint. `supervisor.ServerProcess` runs a server for a client of
another kind, such as TRL's. `sampler.Sampler` completes token ids without a server.
"""
