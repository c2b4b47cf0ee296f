%% @private
%% Pushes here what other nodes broadcast. Each node has one, and they find each other through `pg'.
-module(tinymq_relay).
-behaviour(gen_server).

-export([start_link/0, scope/0, tell_others/2, init/1, handle_call/3, handle_cast/2]).

-spec start_link() -> gen_server:start_ret().
start_link() -> gen_server:start_link(?MODULE, [], [{spawn_opt, [{message_queue_data, off_heap}]}]).

-spec scope() -> atom().
scope() -> tinymq_nodes.

-spec tell_others(tinymq:channel(), term()) -> ok.
tell_others(Channel, Message) ->
    Others = [Relay || Relay <- pg:get_members(scope(), ?MODULE), node(Relay) =/= node()],
    lists:foreach(fun(Relay) -> gen_server:cast(Relay, {push, Channel, Message}) end, Others).

-spec init([]) -> {ok, none}.
init([]) ->
    ok = pg:join(scope(), ?MODULE, self()),
    {ok, none}.

-spec handle_call(term(), gen_server:from(), none) -> {reply, {error, unknown_call}, none}.
handle_call(_Request, _From, none) -> {reply, {error, unknown_call}, none}.

-spec handle_cast({push, tinymq:channel(), term()}, none) -> {noreply, none}.
handle_cast({push, Channel, Message}, none) ->
    case tinymq:push(Channel, Message) of
        {ok, _} -> ok;
        {error, Reason} -> logger:error("tinymq: a broadcast to ~0tP was refused here: ~0tp", [Channel, 20, Reason])
    end,
    {noreply, none}.
