%% @private
%% Does what native code cannot: it reaches other nodes, looks into mailboxes, and logs.
%% Its tasks are queued natively and struck off when done, so a crash loses none.
-module(tinymq_helper).
-behaviour(gen_server).

-export([start_link/1, init/1, handle_call/3, handle_cast/2, handle_info/2]).

-type state() :: #{lane := tinymq_nif:lane(), done := non_neg_integer(), watched := #{pid() => []}}.

%% Milliseconds between looks at a full mailbox, at most.
-define(LONGEST_PAUSE, 100).
%% Its messages are counted one by one at this look, and then once in so many.
-define(FIRST_COUNT, 4).
-define(LOOKS_PER_COUNT, 64).

-spec start_link(tinymq_nif:lane()) -> gen_server:start_ret().
start_link(Lane) -> gen_server:start_link(?MODULE, Lane, []).

-spec init(tinymq_nif:lane()) -> {ok, state()}.
init(Lane) ->
    ok = tinymq_nif:attach(Lane, self()),
    self() ! tasks,
    {ok, #{lane => Lane, done => 0, watched => #{}}}.

-spec handle_call(term(), gen_server:from(), state()) -> {reply, {error, unknown_call}, state()}.
handle_call(_Request, _From, State) -> {reply, {error, unknown_call}, State}.

-spec handle_cast(term(), state()) -> {noreply, state()}.
handle_cast(_Request, State) -> {noreply, State}.

-spec handle_info(term(), state()) -> {noreply, state()}.
handle_info(tasks, #{lane := Lane, done := Done} = State) ->
    case tinymq_nif:next_task(Lane, Done) of
        {Number, Task} when is_integer(Number) ->
            self() ! tasks,
            {noreply, do(Task, State#{done := Number})};
        _ ->
            {noreply, State}
    end;
handle_info({'DOWN', _, process, Pid, _}, #{watched := Watched} = State) when is_map_key(Pid, Watched) ->
    _ = tinymq_nif:forget(Pid),
    {noreply, State#{watched := maps:remove(Pid, Watched)}};
handle_info(_Other, State) ->
    {noreply, State}.

-spec do(tinymq_nif:task(), state()) -> state().
do({send, Pid, Message}, State) ->
    Pid ! Message,
    State;
do({watch, Pid}, #{watched := Watched} = State) ->
    _ = is_map_key(Pid, Watched) orelse monitor(process, Pid),
    State#{watched := Watched#{Pid => []}};
do({check, Pid, Sent, Foreign}, State) ->
    Helper = self(),
    _ = spawn(fun() -> await_room(Pid, Sent, Foreign, 0, monitor(process, Helper)) end),
    State;
do({log, Level, Line}, State) ->
    logger:log(Level, "tinymq: ~ts", [Line]),
    State.

%% The length of a mailbox is cheap to get, but it includes messages that are not ours. A process
%% that leaves many of those unread would starve, so they are counted too, though rarely.
-spec await_room(pid(), pos_integer(), non_neg_integer(), non_neg_integer(), reference()) -> term().
await_room(Pid, Sent, Foreign, Looks, Helper) ->
    Item = if Looks rem ?LOOKS_PER_COUNT =:= ?FIRST_COUNT -> messages; true -> message_queue_len end,
    case count(inspect(Pid, Item), Foreign) of
        gone ->
            ok;
        {Ours, Others} when Ours < Sent ->
            tinymq_nif:resume(Pid, Others);
        {_, Others} ->
            receive
                {'DOWN', Helper, process, _, _} -> ok
            after min(Looks, ?LONGEST_PAUSE) -> await_room(Pid, Sent, Others, Looks + 1, Helper)
            end
    end.

-spec inspect(pid(), message_queue_len | messages) -> non_neg_integer() | [term()] | gone | unknown.
inspect(Pid, Item) ->
    Ask = fun() when node(Pid) =:= node() -> process_info(Pid, Item); () -> erpc:call(node(Pid), erlang, process_info, [Pid, Item]) end,
    try Ask() of
        {Item, Value} -> Value;
        undefined -> gone
    catch
        error:{erpc, noconnection} -> gone;
        error:_ -> unknown
    end.

%% How many messages are ours and how many are not, as far as is known.
-spec count(non_neg_integer() | [term()] | gone | unknown, non_neg_integer()) -> {integer() | unknown, non_neg_integer()} | gone.
count(gone, _) -> gone;
count(unknown, Foreign) -> {unknown, Foreign};
count(Length, Foreign) when is_integer(Length) -> {Length - Foreign, min(Foreign, Length)};
count(Messages, _) ->
    Ours = length(lists:filter(fun is_delivery/1, Messages)),
    {Ours, length(Messages) - Ours}.

-spec is_delivery(term()) -> boolean().
is_delivery({_Channel, Timestamp, [_ | _]}) -> is_integer(Timestamp);
is_delivery({tinymq_gap, _, _, _}) -> true;
is_delivery(_) -> false.
