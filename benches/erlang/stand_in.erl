%% A gen_server stand-in for TinyMQ, with its shape: a call to a router, a cast to the channel's
%% process, and a reply from there. History is a gb_trees.
-module(stand_in).
-behaviour(gen_server).
-export([start/0, push/2, now/1, poll/2, subscribe/3]).
-export([init/1, handle_call/3, handle_cast/2, handle_info/2]).

-define(MAX_AGE, 60000000).

start() -> gen_server:start({local, ?MODULE}, ?MODULE, #{}, []).
push(Channel, Message) -> gen_server:call(?MODULE, {Channel, {push, Message}}, infinity).
now(Channel) -> gen_server:call(?MODULE, {Channel, now}, infinity).
poll(Channel, Since) -> gen_server:call(?MODULE, {Channel, {poll, Since}}, infinity).
subscribe(Channel, Since, Pid) -> gen_server:call(?MODULE, {Channel, {subscribe, Since, Pid}}, infinity).

init(State) -> {ok, State}.

handle_call({Channel, Request}, From, Channels) when is_map_key(Channel, Channels) ->
    gen_server:cast(map_get(Channel, Channels), {From, Request}),
    {noreply, Channels};
handle_call({Channel, _} = Call, From, Channels) ->
    {ok, Pid} = gen_server:start_link(?MODULE, {0, gb_trees:empty(), #{}}, []),
    handle_call(Call, From, Channels#{Channel => Pid}).

handle_cast({From, Request}, {Last, History, Waiting}) ->
    Now = max(Last + 1, os:system_time(microsecond)),
    {Reply, NewHistory, NewWaiting} = answer(Request, Now, History, Waiting),
    gen_server:reply(From, Reply),
    {noreply, {Now, NewHistory, NewWaiting}}.

handle_info({'DOWN', _, process, Pid, _}, {Last, History, Waiting}) -> {noreply, {Last, History, maps:remove(Pid, Waiting)}}.

answer(now, Now, History, Waiting) ->
    {Now, History, Waiting};
answer({push, Message}, Now, History, Waiting) ->
    maps:foreach(fun(Pid, Monitor) -> Pid ! {self(), Now, [Message]}, demonitor(Monitor) end, Waiting),
    {{ok, Now}, expire(gb_trees:insert(Now, Message, History), Now), #{}};
answer({poll, Since}, Now, History, Waiting) ->
    {{ok, Now, newer(Since, History)}, History, Waiting};
answer({subscribe, Since, Pid}, Now, History, Waiting) ->
    case newer(Since, History) of
        [] when is_map_key(Pid, Waiting) -> {{ok, Now}, History, Waiting};
        [] -> {{ok, Now}, History, Waiting#{Pid => monitor(process, Pid)}};
        Messages -> Pid ! {self(), Now, Messages}, {{ok, Now}, History, Waiting}
    end.

expire(History, Now) ->
    case gb_trees:smallest(History) of
        {Oldest, _} when Oldest < Now - ?MAX_AGE -> expire(gb_trees:delete(Oldest, History), Now);
        _ -> History
    end.

newer(Since, History) -> values(gb_trees:next(gb_trees:iterator_from(Since + 1, History))).
values(none) -> [];
values({_, Message, Rest}) -> [Message | values(gb_trees:next(Rest))].
