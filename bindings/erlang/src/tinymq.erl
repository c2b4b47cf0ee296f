%% @doc Named channels with a short history. The calls of arity 1 to 3 that TinyMQ has work as they
%% do there; the rest add persistent subscriptions, patterns and notice of loss.
-module(tinymq).

-export([push/2, now/1, poll/2, subscribe/3, set_global_age/1]).
-export([cursor/0, poll/3, ppoll/3, subscribe/4, unsubscribe/2, psubscribe/2, psubscribe/3, punsubscribe/2]).
-export([broadcast/2, subscribers/1, stats/0, listen/1, stop_listening/1]).
-export_type([channel/0, pattern/0, timestamp/0, since/0, pattern_since/0, subscriber/0, missed/0, failure/0]).

%% A string and a binary with the same text, in UTF-8, are the same channel.
-type channel() :: term().
%% A glob by Redis's rules. It matches channels that are strings or binaries.
-type pattern() :: string() | binary().
%% Microseconds since the epoch.
-type timestamp() :: non_neg_integer().
-type since() :: pattern_since() | last.
-type pattern_since() :: integer() | now | undefined.
%% A name stands for the process that has it now.
-type subscriber() :: pid() | atom() | {atom(), node()}.
-type missed() :: pos_integer() | unknown.
-type failure() ::
    {error, not_started | binary() | {message_too_large | name_too_large | pattern_too_large, pos_integer()}}.

-define(ALL, 16#FFFFFFFF).
%% The marks NONE and ERLANG_TERM of src/mark.rs.
-define(BINARY, 0).
-define(TERM, 1).
%% A longer string is converted here, where the VM can preempt it.
-define(SHORT_STRING, 128).
%% term_to_binary can hold a scheduler for milliseconds on a term that is larger than this.
-define(SMALL_TERM, 32768).

%% @doc Stores a message. Local processes that wait on the channel have it when this returns.
-spec push(channel(), term()) -> {ok, timestamp()} | failure().
push(Channel, Message) when is_binary(Message) -> push(name(Channel), ?BINARY, Message);
push(Channel, Message) ->
    case spend(Message, ?SMALL_TERM) > 0 of
        true -> push(name(Channel), ?TERM, term_to_binary(Message));
        false -> push_large(name(Channel), Message, application:get_env(tinymq, max_message, 0))
    end.

%% @doc Pushes here and on every connected node that runs tinymq. The timestamp is this node's alone.
-spec broadcast(channel(), term()) -> {ok, timestamp()} | failure().
broadcast(Channel, Message) ->
    case push(Channel, Message) of
        {ok, _} = Pushed -> ok = tinymq_relay:tell_others(Channel, Message), Pushed;
        Failure -> Failure
    end.

%% A term that shares its parts can be small in memory and endless when encoded.
-spec push_large(tinymq_nif:name(), term(), non_neg_integer()) -> {ok, timestamp()} | failure().
push_large(Name, Message, Max) ->
    case Max =:= 0 orelse spend(Message, Max + 1) > 0 of
        true -> ok(tinymq_nif:push_term(Name, Message));
        false -> {error, {message_too_large, Max}}
    end.

-spec push(tinymq_nif:name(), 0 | 1, binary()) -> {ok, timestamp()} | failure().
push(Name, Mark, Payload) ->
    case tinymq_nif:push(Name, Mark, Payload) of
        heavy -> ok(tinymq_nif:push_dirty(Name, Mark, Payload));
        Result -> ok(Result)
    end.

%% What is left of a budget after the least that a term's encoding takes. It stops looking once that is nothing.
-spec spend(term(), integer()) -> integer().
spend(_, Left) when Left =< 0 -> Left;
spend([Head | Tail], Left) -> spend(Tail, spend(Head, Left));
spend(Tuple, Left) when is_tuple(Tuple) -> spend(Tuple, tuple_size(Tuple), Left - 1);
spend(Bits, Left) when is_bitstring(Bits) -> Left - 1 - byte_size(Bits);
spend(Map, Left) when map_size(Map) < Left -> maps:fold(fun(Key, Value, So) -> spend(Value, spend(Key, So)) end, Left - 1, Map);
spend(Map, _) when is_map(Map) -> 0;
spend(Fun, Left) when is_function(Fun) -> spend(element(2, erlang:fun_info(Fun, env)), Left - 1);
spend(_, Left) -> Left - 1.

-spec spend(tuple(), non_neg_integer(), integer()) -> integer().
spend(_, Index, Left) when Index =:= 0; Left =< 0 -> Left;
spend(Tuple, Index, Left) -> spend(Tuple, Index - 1, spend(element(Index, Tuple), Left)).

%% @doc A timestamp after every message that the channel has had, and before every later one.
-spec now(channel()) -> timestamp() | failure().
now(Channel) -> tinymq_nif:now(name(Channel)).

%% @doc Like {@link now/1}, for all channels and patterns at once.
-spec cursor() -> timestamp() | failure().
cursor() -> tinymq_nif:cursor().

%% @doc The messages after `Since', oldest first. A gap is counted, and logged unless the caller asked
%% for all that is kept.
-spec poll(channel(), since()) -> {ok, timestamp(), [term()]} | failure().
poll(Channel, Since) ->
    case look(name(Channel), since(Since), ?ALL, false) of
        {Timestamp, Messages, _} -> {ok, Timestamp, Messages};
        Failure -> Failure
    end.

%% @doc Like {@link poll/2}, but says if messages are missing before those that it returns.
-spec poll(channel(), since(), #{limit => pos_integer()}) ->
    {ok, timestamp(), [term()]} | {gap, missed(), timestamp(), [term()]} | failure().
poll(Channel, Since, Options) -> with_gap(look(name(Channel), since(Since), limit(Options), true)).

%% @doc Like {@link poll/3}, for every channel that matches. Each message comes with its channel, named
%% as by {@link psubscribe/2}. After a gap, messages may be missing among those returned too.
-spec ppoll(pattern(), pattern_since(), #{limit => pos_integer()}) ->
    {ok, timestamp(), [{string() | binary(), term()}]}
    | {gap, missed(), timestamp(), [{string() | binary(), term()}]}
    | failure().
ppoll(Pattern, Since, Options) ->
    with_gap(tinymq_nif:poll_pattern(text(Pattern), is_list(Pattern), since(Since), limit(Options))).

-spec limit(term()) -> pos_integer().
limit(Options) -> min(?ALL, option(limit, Options, ?ALL, fun(Value) -> is_integer(Value) andalso Value > 0 end)).

-spec with_gap(tinymq_nif:polled() | failure()) ->
    {ok, timestamp(), [term()]} | {gap, missed(), timestamp(), [term()]} | failure().
with_gap({Timestamp, Messages, 0}) -> {ok, Timestamp, Messages};
with_gap({Timestamp, Messages, Missed}) -> {gap, Missed, Timestamp, Messages};
with_gap(Failure) -> Failure.

-spec look(tinymq_nif:name(), since(), pos_integer(), boolean()) -> tinymq_nif:polled() | failure().
look(Name, Since, Limit, TellGaps) ->
    case tinymq_nif:poll(Name, Since, Limit, TellGaps) of
        heavy -> tinymq_nif:poll_dirty(Name, Since, Limit, TellGaps);
        Result -> Result
    end.

%% @doc Sends `Pid' one `{From, Timestamp, Messages}': now if there are messages after `Since', and
%% otherwise at the next push. If the environment has `{persistent, true}', it stays subscribed.
-spec subscribe(channel(), since(), subscriber()) -> {ok, timestamp()} | failure().
subscribe(Channel, Since, Pid) ->
    case persistent_by_default() of
        true -> follow(Channel, Since, Pid);
        false -> wait(Channel, Since, Pid, none)
    end.

%% @doc Like {@link subscribe/3}, but a loss is told as `{tinymq_gap, Channel, Timestamp, Missed}'.
%% A persistent subscriber gets `{Channel, Timestamp, Messages}' until it unsubscribes or exits.
-spec subscribe(channel(), since(), subscriber(), #{persistent => boolean()}) -> {ok, timestamp()} | failure().
subscribe(Channel, Since, Pid, Options) ->
    case option(persistent, Options, persistent_by_default(), fun is_boolean/1) of
        true -> follow(Channel, Since, Pid);
        false -> wait(Channel, Since, Pid, term_to_binary(Channel))
    end.

-spec persistent_by_default() -> boolean().
persistent_by_default() -> application:get_env(tinymq, persistent, false) =:= true.

-spec follow(channel(), since(), subscriber()) -> {ok, timestamp()} | failure().
follow(Channel, Since, Pid) ->
    ok(tinymq_nif:follow(name(Channel), since(Since), pid(Pid), term_to_binary(Channel))).

-spec wait(channel(), since(), subscriber(), binary() | none) -> {ok, timestamp()} | failure().
wait(Channel, Since, Pid, Label) ->
    Name = name(Channel),
    case tinymq_nif:wait(Name, since(Since), pid(Pid), Label) of
        heavy -> ok(tinymq_nif:wait_dirty(Name, since(Since), pid(Pid), Label));
        Result -> ok(Result)
    end.

%% @doc Ends both kinds of subscription. A local process is sent nothing more once this returns.
-spec unsubscribe(channel(), subscriber()) -> ok | failure().
unsubscribe(Channel, Pid) -> tinymq_nif:leave(name(Channel), false, pid(Pid)).

%% @doc Subscribes persistently, from now, to every channel that matches. Deliveries name their
%% channel by a string if the pattern is one, and otherwise by a binary.
-spec psubscribe(pattern(), subscriber()) -> ok | failure().
psubscribe(Pattern, Pid) -> psubscribe(Pattern, now, Pid).

%% @doc Like {@link psubscribe/2}, but first replays what came after `Since'. The timestamp of any
%% delivery of messages resumes the pattern exactly.
-spec psubscribe(pattern(), pattern_since(), subscriber()) -> ok | failure().
psubscribe(Pattern, Since, Pid) -> tinymq_nif:follow_pattern(text(Pattern), is_list(Pattern), since(Since), pid(Pid)).

-spec punsubscribe(pattern(), subscriber()) -> ok | failure().
punsubscribe(Pattern, Pid) -> tinymq_nif:leave(text(Pattern), true, pid(Pid)).

%% @doc How many subscriptions a push would reach, patterns and socket clients included.
-spec subscribers(channel()) -> non_neg_integer() | failure().
subscribers(Channel) -> tinymq_nif:subscribers(name(Channel)).

-spec stats() -> #{atom() => non_neg_integer()} | failure().
stats() -> tinymq_nif:stats().

%% @doc Sets how many seconds messages can be replayed for, on every channel.
-spec set_global_age(number()) -> ok | failure().
set_global_age(Seconds) -> tinymq_nif:set_max_age(tinymq_app:milliseconds(Seconds)).

%% @doc Serves the channels to socket clients, and returns the port. The options are the flags of
%% `tmq serve', as in `#{listen => "127.0.0.1:6380", max_lag => "16mb"}'.
-spec listen(#{atom() => unicode:chardata() | integer()} | [{atom(), unicode:chardata() | integer()}]) ->
    {ok, inet:port_number()} | failure().
listen(Options) when is_map(Options) -> listen(maps:to_list(Options));
listen(Options) when length(Options) >= 0 -> ok(tinymq_nif:listen(lists:map(fun flag/1, Options)));
listen(_) -> error(badarg).

-spec stop_listening(inet:port_number()) -> ok | failure().
stop_listening(Port) -> tinymq_nif:stop_listening(Port).

-spec flag(term()) -> binary().
flag({Name, Value}) when is_integer(Value) -> flag({Name, integer_to_binary(Value)});
flag({Name, Value}) when is_atom(Name) ->
    iolist_to_binary(["--", string:replace(atom_to_binary(Name), "_", "-", all), $=, unicode:characters_to_binary(Value)]);
flag(_) -> error(badarg).

-spec ok(non_neg_integer() | failure()) -> {ok, non_neg_integer()} | failure().
ok(Number) when is_integer(Number) -> {ok, Number};
ok(Failure) -> Failure.

-spec name(channel()) -> tinymq_nif:name().
name(Channel) when is_binary(Channel) -> Channel;
name(Channel) ->
    case string_length(Channel, 0) of
        none -> {term_to_binary(Channel, [deterministic, {minor_version, 2}])};
        Length when Length =< ?SHORT_STRING -> Channel;
        _ -> <<_/binary>> = unicode:characters_to_binary(Channel)
    end.

-spec string_length(term(), non_neg_integer()) -> non_neg_integer() | none.
string_length([], Length) -> Length;
string_length([C | Rest], Length) when is_integer(C), C >= 0, (C < 16#D800 orelse (C > 16#DFFF andalso C =< 16#10FFFF)) ->
    string_length(Rest, Length + 1);
string_length(_, _) -> none.

-spec text(term()) -> binary() | string().
text(Pattern) ->
    case name(Pattern) of
        {_} -> error(badarg);
        Text -> Text
    end.

%% TinyMQ takes any integer.
-spec since(since()) -> since().
since(Timestamp) when is_integer(Timestamp) -> max(0, min(Timestamp, 1 bsl 58));
since(Other) -> Other.

-spec pid(term()) -> pid().
pid(Pid) when is_pid(Pid) -> Pid;
pid(Name) when is_atom(Name), Name =/= undefined -> pid(whereis(Name));
pid({Name, Node}) when is_atom(Name), is_atom(Node) -> pid(erpc:call(Node, erlang, whereis, [Name]));
pid(_) -> error(badarg).

%% The one option that a call has. Any other is refused, because it is probably a misspelling.
-spec option(atom(), term(), term(), fun((term()) -> boolean())) -> term().
option(_, Options, Default, _) when Options =:= #{} -> Default;
option(Key, Options, _, IsValid) when map_size(Options) =:= 1, is_map_key(Key, Options) ->
    IsValid(map_get(Key, Options)) orelse error(badarg),
    map_get(Key, Options);
option(_, _, _, _) -> error(badarg).
