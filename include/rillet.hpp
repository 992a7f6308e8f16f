/// @file rillet.hpp
/// rillet for C++17: owning handles over rillet.h, whose comments and rules apply to the methods of the same names.
///
/// A failure throws rillet::Error. Without exceptions only the Owned handles are here, for use with the C functions.

#ifndef RILLET_HPP
#define RILLET_HPP

#include "rillet.h"

#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace rillet {

namespace detail {
inline void release(rillet_array *handle) noexcept { rillet_array_release(handle); }
inline void release(rillet_cache *handle) noexcept { rillet_cache_release(handle); }
inline void release(rillet_decoder *handle) noexcept { rillet_decoder_release(handle); }
inline void release(rillet_encoder *handle) noexcept { rillet_encoder_release(handle); }
inline void release(rillet_error *handle) noexcept { rillet_error_release(handle); }
inline void release(rillet_model *handle) noexcept { rillet_model_release(handle); }
inline void release(rillet_options *handle) noexcept { rillet_options_release(handle); }
inline void release(rillet_player *handle) noexcept { rillet_player_release(handle); }
inline void release(rillet_runtime *handle) noexcept { rillet_runtime_release(handle); }
inline void release(rillet_sampler *handle) noexcept { rillet_sampler_release(handle); }
}  // namespace detail

/// The one owner of a handle, or of none.
template <class T> class Owned {
  public:
    Owned() noexcept = default;
    explicit Owned(T *handle) noexcept : handle_(handle) {}
    Owned(Owned &&other) noexcept : handle_(other.detach()) {}
    Owned &operator=(Owned &&other) noexcept {
        detail::release(std::exchange(handle_, other.detach()));
        return *this;
    }
    ~Owned() { detail::release(handle_); }

    explicit operator bool() const noexcept { return handle_ != nullptr; }
    T *get() const noexcept { return handle_; }
    /// Leaves the releasing to the caller.
    [[nodiscard]] T *detach() noexcept { return std::exchange(handle_, nullptr); }
    /// Releases any handle, and gives the place where a C function writes a new one.
    T **out() noexcept {
        detail::release(detach());
        return &handle_;
    }

  private:
    T *handle_ = nullptr;
};

#if defined(__cpp_exceptions) || defined(_CPPUNWIND)

class Error : public std::runtime_error {
  public:
    Error(int32_t code, const std::string &message) : std::runtime_error(message), code_(code) {}
    explicit Error(const Owned<rillet_error> &error) : Error(rillet_error_code(error.get()), rillet_error_message(error.get())) {}
    /// A RILLET_ERROR_* value.
    int32_t code() const noexcept { return code_; }

  private:
    int32_t code_;
};

/// Releases and throws what a C function returned, unless that is NULL.
inline void check(rillet_error *result) {
    if (Owned<rillet_error> error{result}) throw Error(error);
}

/// A string argument, borrowed for the call.
class Text {
  public:
    Text(const char *text) noexcept : text_(text) {}
    Text(const std::string &text) : text_(text.c_str()) {
        if (text.find('\0') != text.npos) throw Error(RILLET_ERROR_INVALID_ARGUMENT, "a string holds a NUL character");
    }
    operator const char *() const noexcept { return text_; }

  private:
    const char *text_;
};

namespace detail {
/// What `function` writes to its last argument.
template <class Result, class Function, class... Arguments> Result written(Function function, Arguments... arguments) {
    Result result{};
    if constexpr (std::is_scalar_v<Result> || std::is_aggregate_v<Result>) check(function(arguments..., &result));
    else check(function(arguments..., result.out()));
    return result;
}
}  // namespace detail

/// Setters can be chained: Options().set("prompt", "A fox.").set("seed", 3).
class Options : public Owned<rillet_options> {
  public:
    using Owned::Owned;

    Options &set(Text name, Text value) & { return change(rillet_options_set_string, name, value); }
    template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0> Options &set(Text name, Number value) & {
        if constexpr (std::is_same_v<Number, bool>) return change(rillet_options_set_bool, name, value);
        else if constexpr (std::is_floating_point_v<Number>) return change(rillet_options_set_float, name, static_cast<double>(value));
        else if (value > 0 && static_cast<uint64_t>(value) > static_cast<uint64_t>(INT64_MAX))
            throw Error(RILLET_ERROR_INVALID_ARGUMENT, std::to_string(value) + " is too large for an option");
        else return change(rillet_options_set_int, name, static_cast<int64_t>(value));
    }
    /// The data is borrowed, and must be valid during each call that receives these options.
    Options &set(Text name, const rillet_tensor &tensor) & { return change(rillet_options_set_tensor, name, &tensor); }
    Options &set(Text name, const Owned<rillet_cache> &cache) & { return change(rillet_options_set_cache, name, cache.get()); }
    Options &set(Text name, const Options &map) & {
        return map ? change(rillet_options_set_map, name, map.get()) : set_json(name, "{}");
    }
    Options &set_bytes(Text name, const void *bytes, size_t count) & { return change(rillet_options_set_bytes, name, bytes, count); }
    Options &set_json(Text name, Text json) & { return change(rillet_options_set_json, name, json); }
    Options &append(Text name, const Options &map) & { return change(rillet_options_append_map, name, map.get()); }

    /// A temporary stays one, so that a chain can be moved from, and no reference outlives it.
    template <class Value> Options set(Text name, const Value &value) && { return std::move(set(name, value)); }
    Options set_bytes(Text name, const void *bytes, size_t count) && { return std::move(set_bytes(name, bytes, count)); }
    Options set_json(Text name, Text json) && { return std::move(set_json(name, json)); }
    Options append(Text name, const Options &map) && { return std::move(append(name, map)); }

    int64_t get_int(Text name) const { return detail::written<int64_t>(rillet_options_get_int, get(), name); }
    double get_float(Text name) const { return detail::written<double>(rillet_options_get_float, get(), name); }
    std::string get_string(Text name) const { return detail::written<const char *>(rillet_options_get_string, get(), name); }
    std::string get_json(Text name = nullptr) const { return detail::written<const char *>(rillet_options_get_json, get(), name); }
    Options get_map(Text name) const { return detail::written<Options>(rillet_options_get_map, get(), name); }
    /// It lasts as long as these options, so a temporary gives none.
    rillet_tensor get_tensor(Text name) const & { return detail::written<rillet_tensor>(rillet_options_get_tensor, get(), name); }
    rillet_tensor get_tensor(Text name) const && = delete;

  private:
    template <class Function, class... Arguments> Options &change(Function function, Arguments... arguments) {
        if (!get()) check(rillet_options_create(out()));
        check(function(get(), arguments...));
        return *this;
    }
};

/// A file or a buffer that holds saved state. It borrows either.
struct Saved : rillet_storage {
    Saved(const char *file) : rillet_storage{sizeof(rillet_storage), file, nullptr, 0, 0} {}
    Saved(const std::string &file) : Saved(static_cast<const char *>(Text(file))) {}
    Saved(const void *bytes, size_t count) : rillet_storage{sizeof(rillet_storage), nullptr, const_cast<void *>(bytes), count, 0} {}
    Saved(const std::vector<unsigned char> &bytes) : Saved(bytes.data(), bytes.size()) {}
};

namespace detail {

template <class Function, class Handle> void save(Function function, Handle *handle, const char *path) {
    Saved file(path ? path : "");
    check(function(handle, &file));
}

template <class Function, class Handle> std::vector<unsigned char> save(Function function, Handle *handle) {
    Saved size(nullptr, 0);
    check(function(handle, &size));
    std::vector<unsigned char> bytes(size.used);
    Saved buffer(bytes);
    check(function(handle, &buffer));
    return bytes;
}

}  // namespace detail

class Cache : public Owned<rillet_cache> {
  public:
    using Owned::Owned;

    void append(const Options &context) { check(rillet_cache_append(get(), context.get())); }
    Cache fork() { return detail::written<Cache>(rillet_cache_fork, get()); }
    void truncate(size_t length) { check(rillet_cache_truncate(get(), length)); }
    Options export_contents() { return detail::written<Options>(rillet_cache_export, get()); }
    void save(Text path) { detail::save(rillet_cache_save, get(), path); }
    std::vector<unsigned char> save() { return detail::save(rillet_cache_save, get()); }
    Options describe() { return detail::written<Options>(rillet_cache_describe, get()); }
};

class Sampler : public Owned<rillet_sampler> {
  public:
    using Owned::Owned;

    rillet_step step() {
        rillet_step step{};
        step.size = sizeof step;
        check(rillet_sampler_step(get(), &step));
        return step;
    }
    void update(const Options &updates) { check(rillet_sampler_update(get(), updates.get())); }
    rillet_tensor read(Text name, int32_t device = RILLET_DEVICE_ANY) {
        return detail::written<rillet_tensor>(rillet_sampler_read, get(), name, device);
    }
    bool poll() { return detail::written<int32_t>(rillet_sampler_poll, get()) != 0; }
    void wait() { check(rillet_sampler_wait(get())); }
    void cancel() const noexcept { rillet_sampler_cancel(get()); }
    void reset() { check(rillet_sampler_reset(get())); }
    Cache fork_cache(Text name) { return detail::written<Cache>(rillet_sampler_fork_cache, get(), name); }
    Sampler fork() { return detail::written<Sampler>(rillet_sampler_fork, get()); }
    void save(Text path) { detail::save(rillet_sampler_save, get(), path); }
    std::vector<unsigned char> save() { return detail::save(rillet_sampler_save, get()); }
    Options describe() { return detail::written<Options>(rillet_sampler_describe, get()); }
};

/// One sampler's part in a batch: its step, unless it has an error.
struct Outcome {
    rillet_step step;
    std::optional<Error> error;
};

/// `samplers` is any range of Samplers, or of pointers to them.
template <class Range> std::vector<Outcome> step_batch(Range &&samplers) {
    std::vector<rillet_sampler *> handles;
    for (auto &sampler : samplers) {
        if constexpr (std::is_base_of_v<Sampler, std::decay_t<decltype(sampler)>>) handles.push_back(sampler.get());
        else handles.push_back(sampler ? sampler->get() : nullptr);
    }
    const size_t count = handles.size();
    std::vector<rillet_step> steps(count);
    std::vector<rillet_error *> results(count);
    std::vector<Owned<rillet_error>> errors(count);
    std::vector<Outcome> outcomes(count);
    for (rillet_step &step : steps) step.size = sizeof step;
    check(rillet_sampler_step_batch(handles.data(), count, steps.data(), results.data()));
    // Every error has an owner before anything can throw.
    for (size_t index = 0; index < count; index++) *errors[index].out() = results[index];
    for (size_t index = 0; index < count; index++) {
        outcomes[index].step = steps[index];
        if (errors[index]) outcomes[index].error.emplace(errors[index]);
    }
    return outcomes;
}

class Decoder : public Owned<rillet_decoder> {
  public:
    using Owned::Owned;

    void push(const rillet_tensor &latents) { check(rillet_decoder_push(get(), &latents)); }
    int64_t poll() { return detail::written<int64_t>(rillet_decoder_poll, get()); }
    /// `wanted` has any of the fields from `format` to `capacity`; with none, RGB8 is lent on the host.
    rillet_frames take(rillet_frames wanted = {}) {
        wanted.size = sizeof wanted;
        check(rillet_decoder_take(get(), &wanted));
        return wanted;
    }
    void cancel() const noexcept { rillet_decoder_cancel(get()); }
    void reset() { check(rillet_decoder_reset(get())); }
    Decoder fork() { return detail::written<Decoder>(rillet_decoder_fork, get()); }
    void save(Text path) { detail::save(rillet_decoder_save, get(), path); }
    std::vector<unsigned char> save() { return detail::save(rillet_decoder_save, get()); }
    Options describe() { return detail::written<Options>(rillet_decoder_describe, get()); }
};

class Encoder : public Owned<rillet_encoder> {
  public:
    using Owned::Owned;

    /// It sets `size` itself.
    void push(rillet_pixels pixels) {
        pixels.size = sizeof pixels;
        check(rillet_encoder_push(get(), &pixels));
    }
    void finish() { check(rillet_encoder_finish(get())); }
    /// With no tensors waiting, the result is false, and as an update it does nothing.
    Options take(int32_t device = RILLET_DEVICE_ANY) { return detail::written<Options>(rillet_encoder_take, get(), device); }
    void cancel() const noexcept { rillet_encoder_cancel(get()); }
    void reset() { check(rillet_encoder_reset(get())); }
    Encoder fork() { return detail::written<Encoder>(rillet_encoder_fork, get()); }
    void save(Text path) { detail::save(rillet_encoder_save, get(), path); }
    std::vector<unsigned char> save() { return detail::save(rillet_encoder_save, get()); }
    Options describe() { return detail::written<Options>(rillet_encoder_describe, get()); }
};

class Player : public Owned<rillet_player> {
  public:
    using Owned::Owned;

    rillet_player_frame take() {
        rillet_player_frame frame{};
        frame.size = sizeof frame;
        check(rillet_player_take(get(), &frame));
        return frame;
    }
    void wait(double seconds) { check(rillet_player_wait(get(), seconds)); }
    /// Gives the number of this change.
    int64_t steer(const Options &updates) { return detail::written<int64_t>(rillet_player_steer, get(), updates.get()); }
    /// It sets `size` itself.
    void input(rillet_pixels pixels) {
        pixels.size = sizeof pixels;
        check(rillet_player_input(get(), &pixels));
    }
    Options snapshot(int64_t frame) { return detail::written<Options>(rillet_player_snapshot, get(), frame); }
    Options describe() { return detail::written<Options>(rillet_player_describe, get()); }
};

class Model : public Owned<rillet_model> {
  public:
    using Owned::Owned;

    Sampler sampler(Text task, const Options &options = {}) const {
        return detail::written<Sampler>(rillet_sampler_create, get(), task, options.get());
    }
    /// For the model's default task.
    Sampler sampler(const Options &options) const { return sampler(nullptr, options); }
    Decoder decoder(const Options &options = {}) const { return detail::written<Decoder>(rillet_decoder_create, get(), options.get()); }
    Encoder encoder(const Options &options = {}) const { return detail::written<Encoder>(rillet_encoder_create, get(), options.get()); }
    Player player(const Options &request, const Options &options = {}) const {
        return detail::written<Player>(rillet_player_create, get(), request.get(), options.get());
    }
    Cache cache(const Options &options = {}) const { return detail::written<Cache>(rillet_cache_create, get(), options.get()); }
    Sampler load_sampler(const Saved &saved) const { return detail::written<Sampler>(rillet_sampler_load, get(), &saved); }
    Decoder load_decoder(const Saved &saved) const { return detail::written<Decoder>(rillet_decoder_load, get(), &saved); }
    Encoder load_encoder(const Saved &saved) const { return detail::written<Encoder>(rillet_encoder_load, get(), &saved); }
    Cache load_cache(const Saved &saved) const { return detail::written<Cache>(rillet_cache_load, get(), &saved); }
    Model derive(const Options &options) const { return detail::written<Model>(rillet_model_derive, get(), options.get()); }
    Options run(Text task, const Options &options = {}) const {
        return detail::written<Options>(rillet_model_run, get(), task, options.get());
    }
    Options describe() const { return detail::written<Options>(rillet_model_describe, get()); }
};

class Array : public Owned<rillet_array> {
  public:
    using Owned::Owned;

    /// It lasts as long as this array, so a temporary gives none.
    rillet_tensor read(void *cuda_stream = nullptr) const & { return detail::written<rillet_tensor>(rillet_array_read, get(), cuda_stream); }
    rillet_tensor read(void *cuda_stream = nullptr) const && = delete;
};

class Runtime : public Owned<rillet_runtime> {
  public:
    using Owned::Owned;

    static Runtime create(const Options &options = {}, const rillet_callbacks *callbacks = nullptr) {
        return detail::written<Runtime>(rillet_runtime_create, options.get(), callbacks);
    }
    Model load(Text path, const Options &options = {}) const {
        return detail::written<Model>(rillet_model_load, get(), path, options.get());
    }
    void pack(Text path, const Options &options, Text folder) const { check(rillet_model_pack(get(), path, options.get(), folder)); }
    Array array(const rillet_tensor &tensor) const { return detail::written<Array>(rillet_array_create, get(), &tensor); }
    Options describe() const { return detail::written<Options>(rillet_runtime_describe, get()); }
};

inline Options probe(const Options &options = {}) { return detail::written<Options>(rillet_probe, options.get()); }

inline std::string ranks_id() {
    char id[RILLET_RANKS_ID_BYTES];
    check(rillet_ranks_id(id));
    return id;
}

#endif  // exceptions

}  // namespace rillet

#endif  // RILLET_HPP
