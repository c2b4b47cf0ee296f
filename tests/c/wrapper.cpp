#include "check.h"
#include <thread>
#include <tmq.hpp>

using namespace std::chrono_literals;
using namespace std::string_view_literals;

template <class T> constexpr bool move_only = std::is_nothrow_move_constructible_v<T> && !std::is_copy_constructible_v<T>;
static_assert(move_only<tmq::Engine> && move_only<tmq::Channel> && move_only<tmq::Subscription> && move_only<tmq::Server>);
static_assert(move_only<tmq::Polled> && move_only<tmq::KeptMessage> && !std::is_copy_constructible_v<tmq::Reader>);
static_assert(tmq::Timeout(1us).milliseconds() == 1 && tmq::Timeout(-1s).milliseconds() == 0 && tmq::Timeout(1.5s).milliseconds() == 1500);
static_assert(tmq::Timeout(std::chrono::hours::max()).milliseconds() == TMQ_FOREVER);

template <class Exception, class Call> bool throws(Call call) {
    try {
        call();
    } catch (const Exception &) {
        return true;
    }
    return false;
}

template <class Range> std::string joined(const Range &messages) {
    std::string all;
    for (tmq::Message message : messages) all += message.data();
    return all;
}

static void pushes_and_polls() {
    tmq::Engine engine;
    for (tmq::Topic topic : {tmq::Topic("a"), tmq::Topic("a\0b"sv), tmq::shard("a")}) {
        const tmq::Timestamp start = engine.now(topic);
        engine.push(topic, "1");
        engine.push_batch(topic, {"2", "3"});
        engine.channel(topic).push_batch(std::vector<std::string>{"4"});
        const tmq::Polled first = engine.poll(topic, start, 3);
        CHECK(joined(first) == "123" && first[0].channel() == topic.name && joined(engine.poll(topic, first.cursor())) == "4");
    }
    engine.push(std::string(200, 'n'), "long");
    CHECK(engine.channels().size() == 4 && engine.stats().pushed == 13 && engine.poll("b", tmq::now, 0, 2ms).empty());

    const tmq::Polled stale = engine.poll("a", 1);
    CHECK(throws<tmq::Gap>([&] { joined(stale); }) && throws<tmq::Gap>([&] { stale.cursor(); }));
    CHECK(stale.gap()->channel == "a" && !stale.gap()->missed && joined(stale) == "1234");
}

static void failures() {
    tmq_options options{};
    options.max_message = 1;
    tmq::Engine engine(options);
    try {
        engine.push("a", "12");
        CHECK(false);
    } catch (const tmq::Error &error) {
        CHECK(error.status() == TMQ_ERR_TOO_LARGE && strstr(error.what(), "max-message"));
    }
    const auto token = std::make_shared<int>();
    CHECK(throws<tmq::Error>([&] { (void)engine.subscribe_once(tmq::pattern("*"), tmq::now, [token](tmq::Message) {}); }));
    CHECK(token.use_count() == 1);
    CHECK(throws<tmq::Error>([&] { (void)engine.serve({"--listen", "127.0.0.1"}); }));
    const tmq::Engine moved = std::move(engine);
    CHECK(throws<tmq::Error>([&] { engine.push("a", ""); }));
}

static void callbacks() {
    static std::string log;
    tmq_set_log_callback([](void *, uint32_t, const char *line) { (log += line) += '\n'; }, nullptr);
    tmq::Engine engine;
    std::string seen;
    int gaps = 0;
    auto prefix = std::make_unique<char>('+');
    tmq::Subscription all = engine.subscribe(
        tmq::pattern("a*"), 1, [&, prefix = std::move(prefix)](tmq::Message m) { (seen += *prefix) += m.data(); },
        [&](const tmq::Gap &) { gaps++; });
    const auto once = engine.subscribe_once("a", tmq::now, [&](tmq::Message) { seen += "(once)"; });
    const auto throwing = engine.subscribe("a", 1, [](tmq::Message m) {
        if (m.data() == "1") throw std::runtime_error("bad\nprice");
        throw 2;
    });
    engine.push("a", "1");
    CHECK(engine.subscriber_count("a") == 2);
    all.unsubscribe();
    engine.push("a", "2");
    CHECK(seen == "+1(once)" && gaps == 1);
    int calls = 0;
    engine.subscribe_into(all, "a", tmq::oldest, [&](tmq::Message) { all.unsubscribe(), calls++; });
    CHECK(calls == 1);
    const std::string start = "a callback for \"a\" threw: ";
    CHECK(log == start + "messages were lost\n" + start + "bad price\n" + start + "an unknown exception\n");
    tmq_set_log_callback(nullptr, nullptr);
}

static void readers() {
    tmq::Engine engine;
    engine.channel("a").push("1", 7);
    tmq::Reader strict = engine.reader();
    strict.subscribe("a", 1);
    CHECK(throws<tmq::Gap>([&] { (void)strict.try_recv(); }));
    const tmq::KeptMessage kept(*strict.recv());
    CHECK(!strict.recv(2ms) && !strict.closed() && kept.data() == "1" && kept.mark() == 7 && strict.fd() >= 0);

    int gaps = 0;
    tmq::Reader reader = engine.reader([&](const tmq::Gap &) { gaps++; });
    reader.subscribe(tmq::pattern("?"), 1);
    engine.push("b", "2");
    CHECK(joined(reader.recv_batch()) == "12" && gaps == 1);
    reader.unsubscribe(tmq::pattern("?"));
    std::thread closer([&] { reader.close(); });
    CHECK(reader.recv_batch().empty() && reader.closed());
    closer.join();
}

int main() {
    pushes_and_polls();
    failures();
    callbacks();
    readers();
}
