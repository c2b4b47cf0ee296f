%% @private
%% Does what native code cannot: it reaches other nodes, looks into mailboxes, and logs.
%% Its chores are queued natively and struck off when done, so a crash loses none.
-module(tinymq_helper).
-behaviour(gen_server).

-export([start_link/1, init/1, handle_call/3, handle_cast/2, handle_info/2]).

-type state() :: #{lane := tinymq_nif:lane(), done := non_neg_integer(), watched := #{pid() => []}}.

%% Milliseconds between looks at a full mailbox, at most.
-define(LONGEST_PAUSE, 100).
%% After this many looks its messages are counted one by one, and again at every power of two.
-define(FIRST_COUNT, 8).

-spec start_link(tinymq_nif:lane()) -> gen_server:start_ret().
start_link(Lane) -> gen_server:start_link(?MODULE, Lane, []).

-spec init(tinymq_nif:lane()) -> {ok, state()}.
init(Lane) ->
    ok = tinymq_nif:attach(Lane, self()),
    self() ! chores,
    {ok, #{lane => Lane, done => 0, watched => #{}}}.

-spec handle_call(term(), gen_server:from(), state()) -> {reply, {error, unknown_call}, state()}.
handle_call(_Request, _From, State) -> {reply, {error, unknown_call}, State}.

-spec handle_cast(term(), state()) -> {noreply, state()}.
handle_cast(_Request, State) -> {noreply, State}.

-spec handle_info(term(), state()) -> {noreply, state()}.
handle_info(chores, #{lane := Lane, done := Done} = State) ->
    case tinymq_nif:next_chore(Lane, Done) of
        {Number, Chore} when is_integer(Number) ->
            self() ! chores,
            {noreply, do(Chore, State#{done := Number})};
        _ ->
            {noreply, State}
    end;
handle_info({'DOWN', _, process, Pid, _}, #{watched := Watched} = State) when is_map_key(Pid, Watched) ->
    _ = tinymq_nif:forget(Pid),
    {noreply, State#{watched := maps:remove(Pid, Watched)}};
handle_info(_Other, State) ->
    {noreply, State}.

-spec do(tinymq_nif:chore(), state()) -> state().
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
    case inspect(Pid, message_queue_len) of
        gone ->
            ok;
        Length when is_integer(Length), Length < Sent + Foreign ->
            tinymq_nif:resume(Pid, min(Foreign, Length));
        _ ->
            Counting = Looks >= ?FIRST_COUNT andalso Looks band (Looks - 1) =:= 0,
            Others = if Counting -> count_foreign(inspect(Pid, messages), Foreign); true -> Foreign end,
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

-spec count_foreign(term(), non_neg_integer()) -> non_neg_integer().
count_foreign(Messages, _) when is_list(Messages) -> length([other || Message <- Messages, not is_delivery(Message)]);
count_foreign(_, Before) -> Before.

-spec is_delivery(term()) -> boolean().
is_delivery({_Channel, Timestamp, [_ | _]}) -> is_integer(Timestamp);
is_delivery({tinymq_gap, _, _, _}) -> true;
is_delivery(_) -> false.
