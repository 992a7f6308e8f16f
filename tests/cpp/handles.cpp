// rillet.hpp's ownership, errors and conversions. Usage: handles BAGEL_MODEL EMPTY_FOLDER
#include <rillet.hpp>

#include <cassert>
#include <cstring>

using namespace rillet;

template <class Work> static bool fails(int32_t code, const char *words, Work work) {
    try {
        work();
    } catch (const Error &error) {
        return error.code() == code && std::strstr(error.what(), words);
    }
    return false;
}

static std::string reply(Sampler sampler) {
    while (!sampler.step().done) {}
    sampler.wait();
    assert(sampler.poll());
    const rillet_tensor tokens = sampler.read("tokens", RILLET_DEVICE_CPU);
    return {static_cast<const char *>(tokens.data), static_cast<size_t>(tokens.shape[0]) * sizeof(int64_t)};
}

static void the_header_has_the_version_of_the_library() {
    static_assert(RILLET_VERSION >= RILLET_MAKE_VERSION(0, 1, 0) && RILLET_MAKE_VERSION(1, 0, 0) > RILLET_MAKE_VERSION(0, 999, 999));
    const auto text = [](int number) { return std::to_string(number); };
    const std::string version = text(RILLET_VERSION_MAJOR) + "." + text(RILLET_VERSION_MINOR) + "." + text(RILLET_VERSION_PATCH);
    assert(probe(Options().set("cuda", false)).get_string("version") == version);
}

static void options_keep_their_types() {
    Options options;
    options.set("a", "text").set("b", true).set("c", 3u).set("d", 0.5f).set("e", std::string("é")).set("f", Options());
    options.set_bytes("g", "xyz", 3).set_json("h", "[1]").append("i", Options().set("j", -1));
    assert(options.get_json() == R"({"a":"text","b":true,"c":3,"d":0.5,"e":"é","f":{},"g":{"bytes":3},"h":[1],"i":[{"j":-1}]})");
    assert(options.get_int("c") == 3 && options.get_float("d") == 0.5 && options.get_string("a") == "text");
    assert(fails(RILLET_ERROR_NOT_FOUND, "z", [&] { options.get_int("z"); }));
    assert(fails(RILLET_ERROR_INVALID_ARGUMENT, "NUL", [&] { options.set("a", std::string("x\0y", 3)); }));
    assert(fails(RILLET_ERROR_INVALID_ARGUMENT, "too large", [&] { options.set("c", UINT64_MAX); }));
}

static void moves_hand_over_ownership(const Model &model) {
    static_assert(!std::is_copy_constructible_v<Cache> && std::is_nothrow_move_assignable_v<Cache>);
    Cache first = model.cache(), second = std::move(first), &same = second;
    assert(!first && second);
    second = std::move(same);
    second = second.fork();
    assert(Cache(second.detach()).describe().get_int("length") == 0 && !second);
    assert(fails(RILLET_ERROR_INVALID_ARGUMENT, "cache", [&] { first.describe(); }));
}

static void caches_and_packs_give_the_same_reply(const Runtime &runtime, const Model &model, const Model &packed) {
    Cache cache = model.cache();
    cache.append(Options().set("text", "What is it?"));
    const auto from = [](const Model &model, const Cache &cache) {
        return reply(model.sampler("text", Options().set("context", cache).set("max_tokens", 4)));
    };
    assert(from(model, cache) == from(model, model.cache(cache.export_contents())));
    // A recipe's model is known by its recipe, so its pack has another identity, and fills a cache of its own.
    assert(fails(RILLET_ERROR_INVALID_ARGUMENT, "another model", [&] { packed.cache(cache.export_contents()); }));
    Cache own = packed.cache();
    own.append(Options().set("text", "What is it?"));
    assert(from(model, cache) == from(packed, own));
    cache.truncate(0);
    assert(cache.describe().get_int("length") == 0 && runtime.describe().get_json("families") != "[]");
}

static void a_batch_keeps_each_error_apart(const Model &model) {
    Options request;
    request.set("prompt", "Why?").set("max_tokens", 4);
    Sampler going = model.sampler("text", request), cancelled = model.sampler("text", request);
    cancelled.cancel();
    const auto outcomes = step_batch(std::vector{&going, &cancelled});
    assert(!outcomes[0].error && outcomes[0].step.count == 1 && outcomes[1].error->code() == RILLET_ERROR_CANCELLED);
    going.reset();
    assert(reply(std::move(going)) == reply(std::move(cancelled)));
}

static void saved_samplers_give_the_same_reply(const Model &model, const std::string &file) {
    Sampler sampler = model.sampler("text", Options().set("prompt", "Why?").set("max_tokens", 4));
    sampler.step();
    sampler.save(file);
    const std::string whole = reply(sampler.fork());
    assert(reply(model.load_sampler(file)) == whole && reply(model.load_sampler(sampler.save())) == whole);
    assert(fails(RILLET_ERROR_INVALID_ARGUMENT, "not a cache", [&] { model.load_cache(file); }));
    const int64_t one = 1;
    float value = 2;
    const auto array = rillet::Runtime::create().array({&value, {RILLET_DEVICE_CPU, 0}, 1, {RILLET_DTYPE_FLOAT, 32, 1}, &one, nullptr, 0});
    value = 3;
    assert(*static_cast<const float *>(array.read().data) == 2);
    assert(model.load_cache(model.cache().save()) && model.load_decoder(model.decoder().fork().save()));
}

int main(int, char **argv) {
    const Runtime runtime = Runtime::create(Options().set("device", "cpu"));
    assert(fails(RILLET_ERROR_NOT_FOUND, "no-such-model", [&] { runtime.load("no-such-model"); }));
    const Model model = runtime.load(argv[1]);
    const Options tokens = model.run("tokenize", Options().set("text", "Why?"));
    assert(tokens.get_tensor("ids").shape[0] > 0 && model.describe().get_string("family") == "bagel");
    Options quick = Options().set("cuda", false);
    assert(probe(quick).get_map("families").get_map("bagel").get_json("tasks") != "{}");
    assert(probe(quick).get_json().find("\"gpus\"") == std::string::npos && probe().get_json("gpus")[0] == '[');
    runtime.pack(argv[1], {}, argv[2]);

    the_header_has_the_version_of_the_library();
    options_keep_their_types();
    moves_hand_over_ownership(model);
    caches_and_packs_give_the_same_reply(runtime, model, runtime.load(argv[2]));
    a_batch_keeps_each_error_apart(model);
    saved_samplers_give_the_same_reply(model, argv[2] + std::string(".state"));
}
