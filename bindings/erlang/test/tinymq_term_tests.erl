%% What can be a message, a channel or an argument.
-module(tinymq_term_tests).
-include("tinymq_test.hrl").
-import(tinymq_support, [collect/1, on/2, push/2, push_all/2]).

term_test_() ->
    [
        ?CASE(any_term_comes_back_equal, []),
        ?CASE(any_term_names_a_channel, []),
        ?CASE(bad_arguments, [{max_message, 100}])
    ].

any_term_comes_back_equal() ->
    Terms = [
        self(), make_ref(), fun lists:sort/1, fun() -> self() end, hd(erlang:ports()), #{a => [1 | 2], 1.0 => {}}, <<>>,
        <<1:3>>, term_to_binary(stays_a_binary), 1 bsl 200, "text", atomics:new(1, []), binary:copy(<<"x">>, 100000)
    ],
    {ok, _} = tinymq:subscribe(a, now, self(), ?PERSISTENT),
    push_all(a, Terms),
    ?assertEqual(on(a, Terms), collect(length(Terms))),
    [?assertMatch({ok, _, Terms}, tinymq:poll(a, undefined)) || _ <- [decoded, remembered]].

any_term_names_a_channel() ->
    Long = lists:duplicate(1000, $é),
    Same = [{"é☃", <<"é☃"/utf8>>}, {"", <<>>}, {Long, unicode:characters_to_binary(Long)}],
    [?assertMatch({ok, _, [same]}, (push(String, same) > 0) andalso tinymq:poll(Binary, undefined)) || {String, Binary} <- Same],
    Distinct = [a, "a", ["a"], {a}, {<<"a">>}, 1, 1.0, [-1], [16#D800], [$a | b], term_to_binary(a, [{minor_version, 2}]), self()],
    [push(Channel, Channel) || Channel <- Distinct],
    [?assertMatch({ok, _, [Channel]}, tinymq:poll(Channel, undefined)) || Channel <- Distinct].

bad_arguments() ->
    [
        ?assertError(badarg, apply(tinymq, Function, Arguments))
     || {Function, Arguments} <- [
            {poll, [a, yesterday]}, {poll, [a, 1.5]}, {poll, [a, now, #{limit => 0}]}, {poll, [a, now, []]},
            {subscribe, [a, now, name]}, {subscribe, [a, "now", self()]}, {subscribe, [a, now, self(), #{persistant => true}]},
            {unsubscribe, [a, 1]}, {psubscribe, [atom, self()]}, {set_global_age, [-1]}, {listen, [nothing]},
            {listen, [[{threads, {}}]]}, {stop_listening, [-1]}, {psubscribe, ["*", last, self()]},
            {ppoll, ["*", last, #{}]}, {ppoll, [atom, now, #{}]}, {ppoll, ["*", now, #{limit => 0}]}
        ]
    ],
    ?assertEqual({error, {message_too_large, 100}}, tinymq:push(a, lists:seq(1, 1000))),
    Endless = lists:foldl(fun(_, Half) -> {Half, Half} end, <<0:8000>>, lists:seq(1, 60)),
    ?assertEqual({error, {message_too_large, 100}}, tinymq:push(a, Endless)),
    ?assertEqual({error, {name_too_large, 4096}}, tinymq:push(lists:duplicate(5000, $a), 1)),
    ?assertEqual({error, {pattern_too_large, 1024}}, tinymq:psubscribe(lists:duplicate(2000, $*), self())),
    ?assertMatch({error, <<"unexpected argument '--lisen", _/binary>>}, tinymq:listen(#{lisen => 0})).
