"""Games of several agents, from PettingZoo and JaxMARL, with a row of the batch for each agent."""
