// Serves prices to Redis clients, until one of them says stop.
//
//   ./price_feed 127.0.0.1:6380
//   redis-cli -p 6380 psubscribe 'price.*'
//   redis-cli -p 6380 publish control stop
#include <iostream>
#include <random>
#include <tmq.hpp>

using namespace std::chrono_literals;

int main(int argc, char **argv) try {
    tmq::Engine engine;
    tmq::Reader control = engine.reader();
    control.subscribe("control");
    tmq::Server server = engine.serve({"--listen", argc > 1 ? argv[1] : "127.0.0.1:6380"});
    std::cout << "port " << server.port() << std::endl;

    tmq::Channel gold = engine.channel("price.gold");
    std::minstd_rand random;
    for (long cents = 265000;; cents += std::uniform_int_distribution<long>(-50, 50)(random)) {
        gold.push(std::to_string(cents));
        for (tmq::Message command : control.recv_batch(100ms)) {
            if (command.data() == "stop") return 0;
        }
    }
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
