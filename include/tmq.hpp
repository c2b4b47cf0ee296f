// tmq for C++17: tmq.h with owning handles, lambdas and exceptions.
//
// The rules on threads, callbacks and fork at the top of tmq.h hold here too. A call that fails
// throws tmq::Error. A handle can be moved but not copied, and one that was moved from throws when used.
#ifndef TMQ_HPP
#define TMQ_HPP

#include <tmq.h>

#include <chrono>
#include <exception>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace tmq {

/// Nanoseconds since the Unix epoch. Every timestamp that the engine gives out is also a cursor.
using Timestamp = std::uint64_t;
inline constexpr Timestamp oldest = TMQ_OLDEST;
inline constexpr Timestamp now = TMQ_NOW;

class Error : public std::runtime_error {
  public:
    explicit Error(tmq_status status) : std::runtime_error(tmq_last_error()), status_(status) {}
    tmq_status status() const noexcept { return status_; }

  private:
    tmq_status status_;
};

/// Notice that messages are missing. It is thrown where it would otherwise go unnoticed.
struct Gap : std::exception {
    Gap(std::string_view in_channel, std::uint64_t count)
        : channel(in_channel), missed(count == TMQ_UNKNOWN ? std::nullopt : std::optional(count)) {}
    const char *what() const noexcept override { return "messages were lost"; }

    /// Empty in a pattern's gap that names no channel.
    std::string channel;
    /// How many, where that is known.
    std::optional<std::uint64_t> missed;
};

/// Thrown by Reader::recv_until if the reader is closed.
struct Closed : std::exception {
    const char *what() const noexcept override { return tmq_status_text(TMQ_CLOSED); }
};

/// A channel, a pattern or a shard channel. A string converts to a channel. It does not own its name.
struct Topic {
    template <class Text, class = std::enable_if_t<std::is_convertible_v<const Text &, std::string_view>>>
    Topic(const Text &text, std::uint32_t of_kind = TMQ_CHANNEL) : name(text), kind(of_kind) {}

    std::string_view name;
    std::uint32_t kind;
};
inline Topic pattern(std::string_view glob) { return {glob, TMQ_PATTERN}; }
inline Topic shard(std::string_view name) { return {name, TMQ_SHARD_CHANNEL}; }

/// Any std::chrono duration, rounded up to milliseconds, or tmq::forever.
class Timeout {
  public:
    constexpr Timeout() = default;
    template <class Rep, class Period> constexpr Timeout(std::chrono::duration<Rep, Period> duration) {
        const std::chrono::duration<double, std::milli> exact = duration;
        if (exact.count() < 1e15) {
            milliseconds_ = exact.count() > 0 ? std::chrono::ceil<std::chrono::milliseconds>(exact).count() : 0;
        }
    }
    constexpr std::int64_t milliseconds() const noexcept { return milliseconds_; }

  private:
    std::int64_t milliseconds_ = TMQ_FOREVER;
};
inline constexpr Timeout forever{};
inline constexpr Timeout no_wait{std::chrono::seconds(0)};

namespace detail {

template <auto Free> struct Deleter {
    template <class T> void operator()(T *handle) const noexcept { Free(handle); }
};
template <class T, auto Free> using Owner = std::unique_ptr<T, Deleter<Free>>;

inline tmq_status check(tmq_status status) {
    if (status < 0) throw Error(status);
    return status;
}

/// Calls a C function whose last parameter is its result.
template <class Result, class Function, class... Arguments> Result get(Function function, Arguments... arguments) {
    Result result{};
    check(function(arguments..., &result));
    return result;
}

} // namespace detail

/// A view of a message. Where it came from says how long it is valid.
class Message {
  public:
    explicit Message(const tmq_message *raw) noexcept : raw_(raw) {}
    std::string_view data() const noexcept { return {static_cast<const char *>(raw_->data), raw_->len}; }
    std::string_view channel() const noexcept { return {raw_->channel, raw_->channel_len}; }
    /// Empty unless it came through a pattern.
    std::string_view pattern() const noexcept { return {raw_->pattern, raw_->pattern_len}; }
    Timestamp timestamp() const noexcept { return raw_->timestamp; }
    std::uint8_t mark() const noexcept { return raw_->mark; }
    const tmq_message *raw() const noexcept { return raw_; }

  private:
    const tmq_message *raw_;
};

/// A copy of a message, valid as long as it lives. Unlike a handle, it must not be used once moved from.
class KeptMessage : public Message {
  public:
    explicit KeptMessage(Message message) : KeptMessage(detail::get<tmq_message *>(tmq_message_keep, message.raw())) {}

  private:
    explicit KeptMessage(tmq_message *copy) noexcept : Message(copy), owner_(copy) {}
    detail::Owner<tmq_message, tmq_message_free> owner_;
};

/// A view of consecutive messages.
class Batch {
  public:
    struct iterator {
        using iterator_category = std::input_iterator_tag;
        using value_type = Message;
        using difference_type = std::ptrdiff_t;
        using pointer = void;
        using reference = Message;

        Message operator*() const noexcept { return Message(at); }
        iterator &operator++() noexcept { return ++at, *this; }
        iterator operator++(int) noexcept { return {at++}; }
        bool operator==(iterator other) const noexcept { return at == other.at; }
        bool operator!=(iterator other) const noexcept { return at != other.at; }

        const tmq_message *at;
    };

    Batch(const tmq_message *first, std::size_t count) noexcept : first_(first), count_(count) {}
    iterator begin() const noexcept { return {first_}; }
    iterator end() const noexcept { return {first_ + count_}; }
    std::size_t size() const noexcept { return count_; }
    bool empty() const noexcept { return count_ == 0; }
    Message operator[](std::size_t index) const noexcept { return Message(first_ + index); }

  private:
    const tmq_message *first_;
    std::size_t count_;
};

/// What a poll found. If there is a gap, everything else here throws it until gap() has been called.
class [[nodiscard]] Polled {
  public:
    explicit Polled(tmq_batch *batch, std::string_view channel) : batch_(batch) {
        if (batch->missed != 0) gap_.emplace(channel, batch->missed);
    }
    const std::optional<Gap> &gap() const noexcept {
        noticed_ = true;
        return gap_;
    }
    /// Poll on from this to miss and repeat nothing.
    Timestamp cursor() const { return checked().cursor; }
    Batch::iterator begin() const { return messages().begin(); }
    Batch::iterator end() const { return messages().end(); }
    std::size_t size() const { return checked().count; }
    bool empty() const { return size() == 0; }
    Message operator[](std::size_t index) const { return messages()[index]; }

  private:
    const tmq_batch &checked() const {
        if (!batch_) throw std::logic_error("tmq: this poll was moved from");
        if (gap_ && !noticed_) throw *gap_;
        return *batch_;
    }
    Batch messages() const { return {checked().messages, checked().count}; }

    detail::Owner<tmq_batch, tmq_batch_free> batch_;
    std::optional<Gap> gap_;
    mutable bool noticed_ = false;
};

/// Unsubscribes when destroyed, as tmq_unsubscribe does.
class [[nodiscard]] Subscription {
  public:
    Subscription() = default;
    Subscription(Subscription &&other) noexcept : raw_(std::exchange(other.raw_, nullptr)) {}
    Subscription &operator=(Subscription other) noexcept { return std::swap(raw_, other.raw_), *this; }
    ~Subscription() { unsubscribe(); }
    void unsubscribe() noexcept { tmq_unsubscribe(std::exchange(raw_, nullptr)); }

  private:
    friend class Engine;
    tmq_subscription *raw_ = nullptr;
};

/// One channel, looked up once: the fastest way to push.
class Channel {
  public:
    Channel(const tmq_engine *engine, Topic topic)
        : name_(topic.name), raw_(detail::get<tmq_channel *>(tmq_channel_open, engine, topic.kind, name_.data(), name_.size())) {}

    Timestamp push(std::string_view data, std::uint8_t mark = 0) const {
        return detail::get<Timestamp>(tmq_channel_push_marked, raw(), mark, data.data(), data.size());
    }
    /// Pushes a range of strings. Returns the timestamp of the last.
    template <class Range = std::initializer_list<std::string_view>> Timestamp push_batch(const Range &payloads) const {
        static_assert(std::is_lvalue_reference_v<decltype(*std::begin(payloads))>, "the range must hold its strings");
        std::vector<tmq_bytes> batch;
        for (std::string_view payload : payloads) batch.push_back({payload.data(), payload.size()});
        return detail::get<Timestamp>(tmq_channel_push_batch, raw(), batch.data(), batch.size());
    }
    Timestamp now() const { return detail::get<Timestamp>(tmq_channel_now, raw()); }
    /// Up to `limit` messages after `since`, or all if it is 0.
    Polled poll(Timestamp since, std::size_t limit = 0, Timeout timeout = no_wait) const {
        return Polled(detail::get<tmq_batch *>(tmq_channel_poll, raw(), since, limit, timeout.milliseconds()), name_);
    }
    std::size_t subscriber_count() const { return detail::get<std::size_t>(tmq_channel_subscriber_count, raw()); }
    tmq_channel *raw() const noexcept { return raw_.get(); }

  private:
    std::string name_;
    detail::Owner<tmq_channel, tmq_channel_free> raw_;
};

/// One stream from any number of channels and patterns. What it returns is valid until the next receive.
///
/// A gap goes to `on_gap`. Without one it is thrown, and the next receive goes on after it.
class Reader {
  public:
    explicit Reader(const tmq_engine *engine, std::function<void(const Gap &)> on_gap = nullptr)
        : raw_(detail::get<tmq_reader *>(tmq_reader_new, engine)), on_gap_(std::move(on_gap)) {}

    void subscribe(Topic topic, Timestamp since = now) {
        detail::check(tmq_reader_add(raw(), topic.kind, topic.name.data(), topic.name.size(), since));
    }
    void unsubscribe(Topic topic) { detail::check(tmq_reader_remove(raw(), topic.kind, topic.name.data(), topic.name.size())); }

    /// Up to `limit` messages. It is empty if the time passes or the reader is closed.
    [[nodiscard]] Batch recv_batch(Timeout timeout = forever, std::size_t limit = 256) {
        return receive(tmq_reader_recv_batch, timeout.milliseconds(), limit).second;
    }
    /// Up to `limit` messages that are no later than `until`, without waiting. There is no batch once the
    /// reader has caught up with `until`. A closed reader cannot catch up, and throws tmq::Closed.
    [[nodiscard]] std::optional<Batch> recv_until(Timestamp until, std::size_t limit = 256) {
        const auto [status, batch] = receive(tmq_reader_recv_until, until, limit);
        if (status == TMQ_CLOSED) throw Closed();
        return status == TMQ_CAUGHT_UP ? std::nullopt : std::optional(batch);
    }
    [[nodiscard]] std::optional<Message> recv(Timeout timeout = forever) {
        const Batch batch = recv_batch(timeout, 1);
        return batch.empty() ? std::nullopt : std::optional(batch[0]);
    }
    [[nodiscard]] std::optional<Message> try_recv() { return recv(no_wait); }

    /// One cursor for all of its topics, if there is one just now. See tmq_reader_cursor.
    [[nodiscard]] std::optional<Timestamp> cursor() {
        Timestamp found = 0;
        return detail::check(tmq_reader_cursor(raw(), &found)) == TMQ_OK ? std::optional(found) : std::nullopt;
    }
    /// See tmq_reader_fd.
    int fd() { return detail::get<int>(tmq_reader_fd, raw()); }
    /// Wakes whoever is blocked on it. Any thread may call this.
    void close() noexcept { tmq_reader_close(raw()); }
    /// Whether the last receive found it closed.
    bool closed() const noexcept { return closed_; }
    tmq_reader *raw() const noexcept { return raw_.get(); }

  private:
    /// Calls a C receive, whose `bound` is a timeout or a cursor, until it gives something other than a gap.
    template <class Function, class Bound> std::pair<tmq_status, Batch> receive(Function function, Bound bound, std::size_t limit) {
        if (buffer_.size() < limit) buffer_.resize(limit);
        for (;;) {
            std::size_t count = 0;
            const auto status = detail::check(function(raw(), bound, buffer_.data(), limit, &count));
            closed_ = status == TMQ_CLOSED;
            if (status != TMQ_GAP) return {status, Batch(buffer_.data(), count)};
            const Gap gap(Message(buffer_.data()).channel(), buffer_[0].missed);
            if (!on_gap_) throw gap;
            on_gap_(gap);
        }
    }

    detail::Owner<tmq_reader, tmq_reader_free> raw_;
    std::function<void(const Gap &)> on_gap_;
    std::vector<tmq_message> buffer_;
    bool closed_ = false;
};

/// Serves an engine to socket clients until destroyed. See tmq_server_start.
class [[nodiscard]] Server {
  public:
    Server(const tmq_engine *engine, const std::vector<std::string> &flags) {
        std::vector<const char *> words;
        for (const auto &flag : flags) words.push_back(flag.c_str());
        raw_.reset(detail::get<tmq_server *>(tmq_server_start, engine, static_cast<int>(words.size()), words.data()));
    }
    std::uint16_t port() const { return detail::get<std::uint16_t>(tmq_server_port, raw_.get()); }

  private:
    detail::Owner<tmq_server, tmq_server_stop> raw_;
};

namespace detail {

/// The default for a subscription's gaps. Like any exception in a callback, it ends up in the log.
struct ThrowGap {
    void operator()(const Gap &gap) const { throw gap; }
};

template <class OnMessage, class OnGap> struct Callbacks {
    OnMessage on_message;
    OnGap on_gap;

    static void call(void *user, const tmq_message *raw) noexcept {
        auto &self = *static_cast<Callbacks *>(user);
        try {
            if (raw->missed == 0) {
                self.on_message(Message(raw));
            } else {
                self.on_gap(Gap(Message(raw).channel(), raw->missed));
            }
        } catch (const std::exception &error) {
            log(*raw, error.what());
        } catch (...) {
            log(*raw, "an unknown exception");
        }
    }
    static void destroy(void *user) noexcept { delete static_cast<Callbacks *>(user); }

    static void log(const tmq_message &raw, const char *what) noexcept {
        try {
            tmq_log_error(("a callback for \"" + std::string(raw.channel) + "\" threw: " + what).c_str());
        } catch (...) {
            tmq_log_error(what);
        }
    }
};

} // namespace detail

/// A channel, as Engine::channels lists it.
struct ChannelInfo {
    std::string name;
    bool shard;
    std::size_t subscribers;
    std::uint64_t messages;
    std::uint64_t bytes;
};

class Engine {
  public:
    /// `options.size` is set for you.
    explicit Engine(tmq_options options = {}) {
        options.size = sizeof options;
        raw_.reset(detail::get<tmq_engine *>(tmq_engine_new, &options));
    }

    Channel channel(Topic topic) const { return {raw(), topic}; }
    Timestamp push(Topic topic, std::string_view data) const {
        char name[128];
        // The C call takes a C string. Any other name needs a handle.
        if (topic.kind != TMQ_CHANNEL || topic.name.size() >= sizeof name || topic.name.find('\0') != topic.name.npos) {
            return channel(topic).push(data);
        }
        name[topic.name.copy(name, sizeof name)] = '\0';
        return detail::get<Timestamp>(tmq_push, raw(), name, data.data(), data.size());
    }
    template <class Range = std::initializer_list<std::string_view>> Timestamp push_batch(Topic topic, const Range &payloads) const {
        return channel(topic).push_batch(payloads);
    }
    Timestamp now(Topic topic) const { return channel(topic).now(); }
    /// Like now, for all channels and patterns at once.
    Timestamp cursor() const { return detail::get<Timestamp>(tmq_engine_cursor, raw()); }
    /// Up to `limit` messages of a channel or a pattern after `since`, or all if it is 0.
    Polled poll(Topic topic, Timestamp since, std::size_t limit = 0, Timeout timeout = no_wait) const {
        const auto name = topic.name;
        auto *batch = detail::get<tmq_batch *>(tmq_poll_topic, raw(), topic.kind, name.data(), name.size(), since, limit, timeout.milliseconds());
        return Polled(batch, topic.kind == TMQ_PATTERN ? std::string_view() : name);
    }
    std::size_t subscriber_count(Topic topic) const { return channel(topic).subscriber_count(); }

    /// Calls `on_message(Message)` and `on_gap(const Gap &)`, which are moved into the subscription.
    /// An exception from either is caught and logged, and so is a gap that has no `on_gap`.
    template <class OnMessage, class OnGap = detail::ThrowGap>
    Subscription subscribe(Topic topic, Timestamp since, OnMessage on_message, OnGap on_gap = {}) const {
        Subscription subscription;
        subscribe_into(subscription, topic, since, std::move(on_message), std::move(on_gap));
        return subscription;
    }
    /// The same, but `subscription` is set before the first call, so that a callback can end it.
    template <class OnMessage, class OnGap = detail::ThrowGap>
    void subscribe_into(Subscription &subscription, Topic topic, Timestamp since, OnMessage on_message, OnGap on_gap = {}) const {
        start(subscription, topic, since, false, std::move(on_message), std::move(on_gap));
    }
    /// Like subscribe, for the next message only.
    template <class OnMessage, class OnGap = detail::ThrowGap>
    Subscription subscribe_once(Topic topic, Timestamp since, OnMessage on_message, OnGap on_gap = {}) const {
        Subscription subscription;
        start(subscription, topic, since, true, std::move(on_message), std::move(on_gap));
        return subscription;
    }
    Reader reader(std::function<void(const Gap &)> on_gap = nullptr) const { return Reader(raw(), std::move(on_gap)); }
    Server serve(std::initializer_list<std::string> flags) const { return {raw(), flags}; }

    void set_max_age(Timeout age) const {
        detail::check(tmq_engine_set_max_age(raw(), age.milliseconds() < 0 ? INT64_MAX : age.milliseconds()));
    }
    tmq_stats stats() const {
        tmq_stats figures{};
        figures.size = sizeof figures;
        detail::check(tmq_engine_stats(raw(), &figures));
        return figures;
    }
    std::vector<ChannelInfo> channels() const {
        struct Listing {
            std::vector<ChannelInfo> channels;
            std::exception_ptr failure;
        } listing;
        const auto add = [](void *user, const tmq_channel_info *info) noexcept {
            auto &list = *static_cast<Listing *>(user);
            try {
                const bool is_shard = info->kind == TMQ_SHARD_CHANNEL;
                list.channels.push_back({{info->name, info->name_len}, is_shard, info->subscribers, info->messages, info->bytes});
            } catch (...) {
                list.failure = std::current_exception();
            }
        };
        detail::check(tmq_engine_channels(raw(), add, &listing));
        if (listing.failure) std::rethrow_exception(listing.failure);
        return std::move(listing.channels);
    }
    tmq_engine *raw() const noexcept { return raw_.get(); }

  private:
    template <class OnMessage, class OnGap>
    void start(Subscription &subscription, Topic topic, Timestamp since, bool once, OnMessage on_message, OnGap on_gap) const {
        using Callbacks = detail::Callbacks<OnMessage, OnGap>;
        tmq_subscribe_options options{};
        options.size = sizeof options;
        options.kind = topic.kind;
        options.name = topic.name.data();
        options.name_len = topic.name.size();
        options.since = since;
        options.once = once;
        options.on_message = options.on_gap = Callbacks::call;
        options.destroy = Callbacks::destroy;
        options.user = new Callbacks{std::move(on_message), std::move(on_gap)};
        subscription.unsubscribe();
        detail::check(tmq_subscribe_with(raw(), &options, &subscription.raw_));
    }

    detail::Owner<tmq_engine, tmq_engine_free> raw_;
};

} // namespace tmq

#endif
