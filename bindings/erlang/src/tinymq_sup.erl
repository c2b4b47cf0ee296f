%% @private
-module(tinymq_sup).
-behaviour(supervisor).

-export([start_link/0, init/1]).

-spec start_link() -> supervisor:startlink_ret().
start_link() -> supervisor:start_link({local, ?MODULE}, ?MODULE, []).

%% A helper holds no state, so restarting one often is better than giving up on every subscription.
-spec init([]) -> {ok, {supervisor:sup_flags(), [supervisor:child_spec()]}}.
init([]) ->
    Helpers = [#{id => Lane, start => {tinymq_helper, start_link, [Lane]}} || Lane <- [local, remote]],
    {ok, {#{intensity => 1000, period => 1}, Helpers}}.
