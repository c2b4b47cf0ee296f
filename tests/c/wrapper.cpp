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

static void one_cursor(int each) {
    tmq::Engine engine;
    engine.push("a1", "early");
    const tmq::Timestamp start = engine.cursor();
    std::string all, seen;
    for (int n = 0; n < each; n++) engine.push("a1", "x"), engine.push("a2", "y"), all += "xy";
    const tmq::Timestamp end = engine.cursor();
    engine.push("a2", "late");

    const tmq::Polled first = engine.poll(tmq::pattern("a?"), start, 2);
    CHECK(first[0].channel() == "a1" && first[1].channel() == "a2" && first[1].pattern() == "a?");
    CHECK(joined(first) + joined(engine.poll(tmq::pattern("a?"), first.cursor())) == all + "late");

    tmq::Reader reader = engine.reader(), resumed = engine.reader();
    reader.subscribe(tmq::pattern("a?"), start);
    seen += reader.recv()->data();
    resumed.subscribe(tmq::pattern("a?"), reader.cursor().value());
    while (const auto batch = resumed.recv_until(end, 3)) seen += joined(*batch);
    CHECK(seen == all && resumed.recv()->data() == "late");
    resumed.close();
    CHECK(throws<tmq::Closed>([&] { (void)resumed.recv_until(end); }));
}

static void a_missing_beginning(int count) {
    tmq::Engine engine;
    const tmq::Timestamp first = engine.push("a", "old");
    while (--count) engine.push("a", "old");
    engine.set_max_age(0s);
    std::this_thread::sleep_for(2ms);
    for (tmq::Topic topic : {tmq::Topic("a"), tmq::pattern("a*")}) {
        const tmq::Polled polled = engine.poll(topic, tmq::oldest);
        CHECK(throws<tmq::Gap>([&] { polled.size(); }) && polled.gap() && polled.empty());
        tmq::Reader reader = engine.reader();
        reader.subscribe(topic, tmq::oldest);
        CHECK(reader.cursor().value_or(tmq::oldest) < first);
        CHECK(throws<tmq::Gap>([&] { (void)reader.recv_until(tmq::now); }));
    }
}

int main() {
    for (int count : {2, 50}) one_cursor(count), a_missing_beginning(count);
    pushes_and_polls();
    failures();
    callbacks();
    readers();
}
