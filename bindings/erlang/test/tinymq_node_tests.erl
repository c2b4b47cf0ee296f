%% Subscribers and broadcasts across nodes.
-module(tinymq_node_tests).
-include("tinymq_test.hrl").
-export([relay/1]).
-import(tinymq_support, [collect/1, eventually/1, kill_helpers/0, next/0, on/2, push/2, push_all/2, stat/1]).

node_test_() ->
    [
        ?CASE(a_broadcast_crosses_to_each_node_once, []),
        ?CASE(subscribers_on_another_node, [])
    ].

relay(To) ->
    receive go -> ok end,
    (fun Loop() -> receive Message -> To ! Message, Loop() end end)().

start_peer() ->
    peer:start_link(#{
        name => peer:random_name(),
        host => "127.0.0.1",
        longnames => true,
        args => ["-pa", filename:dirname(code:which(?MODULE)), "-setcookie", atom_to_list(erlang:get_cookie()), "-kernel", "inet_dist_use_interface", "{127,0,0,1}"]
    }).

a_broadcast_crosses_to_each_node_once() ->
    [{ok, Peer, Node}, {ok, Bystander, _}] = [start_peer(), start_peer()],
    ok = erpc:call(Node, application, start, [tinymq]),
    Joined = fun(Where) -> length(erpc:call(Where, pg, get_members, [tinymq_relay:scope(), tinymq_relay])) =:= 2 end,
    eventually(fun() -> Joined(node()) andalso Joined(Node) end),
    Idle = [spawn(Node, timer, sleep, [infinity]) || _ <- lists:seq(1, 50)],
    [{ok, _} = erpc:call(Node, tinymq, subscribe, [{room, 1}, now, Pid, ?PERSISTENT]) || Pid <- Idle],
    Sent = fun() -> {ok, Count} = net_kernel:node_info(Node, out), Count end,
    {Before, Messages} = {Sent(), [{N, self()} || N <- lists:seq(1, 1000)]},
    [{ok, _} = tinymq:broadcast({room, 1}, Message) || Message <- Messages],
    ?assert(Sent() - Before < 1100),
    Has = fun(Where, Channel, All) -> element(3, erpc:call(Where, tinymq, poll, [Channel, undefined])) =:= All end,
    eventually(fun() -> Has(Node, {room, 1}, Messages) end),
    ?assert(Has(node(), {room, 1}, Messages)),
    Scope = whereis(tinymq_relay:scope()),
    exit(Scope, kill),
    eventually(fun() -> not lists:member(whereis(tinymq_relay:scope()), [Scope, undefined]) andalso Joined(node()) end),
    eventually(fun() -> {ok, _} = erpc:call(Node, tinymq, broadcast, ["back", <<"x">>]), not Has(node(), "back", []) end),
    [peer:stop(Each) || Each <- [Peer, Bystander]].

subscribers_on_another_node() ->
    {ok, Peer, Node} = start_peer(),
    Remote = spawn(Node, ?MODULE, relay, [self()]),
    {ok, _} = tinymq:subscribe(a, now, Remote, ?PERSISTENT),
    push_all(a, lists:seq(1, 300000)),
    Length = fun() -> element(2, erpc:call(Node, erlang, process_info, [Remote, message_queue_len])) end,
    eventually(fun() -> Length() >= 128 end),
    timer:sleep(300),
    ?assert(Length() < 600),
    kill_helpers(),
    Remote ! go,
    ?assert(on(a, lists:seq(1, 300000)) =:= collect(300000)),
    {ok, _} = tinymq:subscribe(b, now, Remote),
    Timestamp = push(b, once),
    ?assertMatch({From, Timestamp, [once]} when is_pid(From), next()),
    peer:stop(Peer),
    eventually(fun() -> stat(processes) + tinymq:subscribers(a) =:= 0 end).
